// What torch_ipcrc/_sharing/_publication.py needs.
#include "runtime/publishing.h"
#include "torch/current_region.h"
#include "torch/python/bindings.h"

namespace ipcrc {
namespace {

// An object of the runtime's, in Python's hands. A forked child inherits it without its records,
// and must neither use nor destroy it.
template <class T>
class OfThisProcess {
 public:
  explicit OfThisProcess(std::shared_ptr<T> object) : object_(std::move(object)) {}
  OfThisProcess(OfThisProcess&&) = default;
  ~OfThisProcess() {
    if (is_inherited()) new std::shared_ptr<T>(std::move(object_));
  }

  bool is_inherited() const { return node_ != find_node(); }
  std::shared_ptr<T> get() const {
    if (is_inherited()) {
      throw ShareError(ShareError::Kind::kOther,
                       "this publication was opened by the process that this one was forked from. "
                       "Call attach() in the child.");
    }
    if (!object_) throw closed_publication();
    return object_;
  }
  std::shared_ptr<T> release() { return is_inherited() ? nullptr : std::move(object_); }

 private:
  const Node* const node_ = find_node();
  // Guarded by the GIL.
  std::shared_ptr<T> object_;
};

using PublicationHandle = OfThisProcess<Publication>;

NameKey key_from(std::string_view text) {
  NameKey key{};
  text.copy(key.data(), key.size());
  return key;
}

template <class Action>
auto without_gil(Action action) {
  const GilRelease release;
  return action();
}

py::tuple publish_binding(const std::string& name, const std::string& key,
                          const std::string& ticket, bool replace, double timeout) {
  // Built first, so that a failure replaces nothing.
  py::object tensors =
      open_unspent_ticket(published_ticket(ticket, node().endpoint().self), timeout, nullptr);
  return py::make_tuple(PublicationHandle(without_gil([&] {
                          return publish(runtime(), name, key_from(key), ticket, replace,
                                         from_seconds(timeout));
                        })),
                        tensors);
}

// None if the name is free.
py::object attach_binding(const std::string& key, double timeout, bool only_to_keep) {
  std::optional<FoundPublication> found = without_gil(
      [&] { return look_up(node().endpoint().rendezvous, key_from(key), from_seconds(timeout)); });
  if (!found) return py::none();
  const std::string bytes = found->file->ticket();
  const Ticket ticket = published_ticket(bytes, found->member);
  if (!only_to_keep) start_cuda_for(ticket.messages);
  const Opening opening{.region = &CurrentRegion::without_saver(), .only_to_keep = only_to_keep};
  PublicationHandle publication(without_gil([&] {
    return attach(runtime(), key_from(key), std::move(*found), ticket.messages, opening,
                  from_seconds(timeout));
  }));
  py::object tensors =
      only_to_keep ? py::none() : open_unspent_ticket(ticket, timeout, opening.region);
  return py::make_tuple(std::move(publication), tensors);
}

py::list list_publications(const std::string& folder, double timeout) {
  const Rendezvous rendezvous(folder);
  py::list rows;
  for (const NameKey& key : rendezvous.keys()) {
    try {
      const std::optional<FoundPublication> found =
          without_gil([&] { return look_up(rendezvous, key, from_seconds(timeout)); });
      if (!found) continue;
      const PublicationFile& file = *found->file;
      rows.append(py::make_tuple(py::bytes(file.name()), file.version(), file.records().nbytes,
                                 file.pids()));
    } catch (const ShareError&) {
      // It is another user's, or all its members are stopped.
    }
  }
  return rows;
}

// What reading() and writing() return. In Python, a KeyboardInterrupt could come between the start
// of the turn and that of the block, and the turn would last as long as the traceback.
class TurnContext {
 public:
  TurnContext(py::object publication, bool writes, double timeout)
      : publication_(std::move(publication)), writes_(writes), timeout_(timeout) {}

  uint64_t enter() {
    if (std::exchange(used_, true)) {
      throw ShareError(ShareError::Kind::kOther,
                       "this turn has been entered before. Call reading() or writing() again.");
    }
    const auto publication = publication_.cast<const PublicationHandle&>().get();
    const Time deadline = Clock::now() + from_seconds(timeout_);
    turn_.emplace(without_gil(
        [&] { return writes_ ? publication->write(deadline) : publication->read(deadline); }));
    return turn_->get()->version();
  }

  void exit(py::handle kind, py::handle, py::handle) {
    const bool succeeded = kind.is_none();
    if (const auto turn = turn_ ? turn_->release() : nullptr)
      without_gil([&] { turn->end(succeeded); });
  }

 private:
  py::object publication_;
  const bool writes_;
  const double timeout_;
  bool used_ = false;
  std::optional<OfThisProcess<Publication::Turn>> turn_;
};

template <bool kWrites>
TurnContext turn_context(py::object publication, double timeout) {
  return {std::move(publication), kWrites, timeout};
}

}  // namespace

void bind_publications(py::module_& module) {
  py::class_<TurnContext>(module, "Turn", py::module_local())
      .def("__enter__", &TurnContext::enter)
      .def("__exit__", &TurnContext::exit);

  py::class_<PublicationHandle>(module, "Publication", py::module_local())
      .def("version", [](const PublicationHandle& handle) { return handle.get()->version(); })
      .def("is_replaced",
           [](const PublicationHandle& handle) { return handle.get()->is_replaced(); })
      .def("reading", &turn_context<false>)
      .def("writing", &turn_context<true>)
      .def("wait_newer",
           [](const PublicationHandle& handle, int64_t version, double timeout) {
             const std::shared_ptr<Publication> publication = handle.get();
             const GilRelease release;
             return publication->wait_newer(version, Clock::now() + from_seconds(timeout));
           })
      .def("close", [](PublicationHandle& handle) {
        if (const auto publication = handle.release()) without_gil([&] { publication->close(); });
      });

  module.def("publish", &publish_binding);
  module.def("attach", &attach_binding);
  module.def("publications", &list_publications);
}

}  // namespace ipcrc
