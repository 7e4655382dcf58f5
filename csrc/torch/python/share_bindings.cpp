// From a structure of tensors to a ticket. What is not a plain value, container or tensor goes to
// torch_ipcrc/_structure.py, which takes it apart or says why it can't be sent.
#include <c10/util/flat_hash_map.h>

#include <bit>

#include "torch/compat/python_objects.h"
#include "torch/devices.h"
#include "torch/python/bindings.h"
#include "torch/python/storages.h"

namespace ipcrc {
namespace {

void check_ticket_size(size_t tree_size, size_t storages) {
  if (Ticket::size_bound(tree_size, storages) <= Ticket::kLargest) return;
  throw std::invalid_argument("a ticket can have " + format_size(Ticket::kLargest) +
                              ", and this one could need more. Share it in parts, and put large "
                              "plain values into tensors.");
}

// Changes no tensor, so that a refusal leaves everything as it was.
class Flattener {
 public:
  explicit Flattener(py::handle root) { add(root); }

  TreeWriter tree;
  std::vector<c10::Storage> storages;
  // Whether it has a part that PyTorch or Python could refuse to put together again.
  bool needs_trial = false;

 private:
  // A dict's key, or else a place in a sequence.
  struct Step {
    py::handle key;
    size_t index = 0;
  };

  // An item that kAgain can stand for.
  struct Ended {
    uint32_t index;
    uint32_t levels;
  };

  void add(py::handle object) {
    PyObject* raw = object.ptr();
    if (PyUnicode_Check(raw)) return add_text(object);
    if (const at::Tensor* tensor = plain_tensor(object)) return add_tensor(object, *tensor);
    if (object.is_none()) return tree.add(Tag::kNone);
    if (PyBool_Check(raw)) return tree.add(Tag::kBool, raw == Py_True);
    if (PyLong_Check(raw)) return add_int(object);
    if (PyFloat_Check(raw)) {
      return tree.add(Tag::kFloat, std::bit_cast<uint64_t>(PyFloat_AS_DOUBLE(raw)));
    }
    if (add_again(object)) return;
    if (PyBytes_Check(raw)) return add_bytes(Tag::kBytes, object, object.cast<std::string_view>());
    const size_t outer_depth = std::exchange(depth_reached_, path_.size());
    add_container(object);
    note_end(object, depth_reached_ - path_.size());
    depth_reached_ = std::max(depth_reached_, outer_depth);
  }

  void add_container(py::handle object) {
    if (PyDict_Check(object.ptr())) return add_dict(object);
    if (PyList_Check(object.ptr())) return add_items(Tag::kList, object);
    if (PyTuple_CheckExact(object.ptr())) return add_items(Tag::kTuple, object);
    if (PyTuple_Check(object.ptr())) return add_tuple_subclass(object);
    py::list path;
    for (const Step step : path_) step.key ? path.append(step.key) : path.append(step.index);
    add_items(Tag::kComposite, structure_function("take_apart")(object, path));
    needs_trial = true;
  }

  void add_tuple_subclass(py::handle tuple) {
    if (!take_tuple_apart_) take_tuple_apart_ = structure_function("NamedTuples")();
    const py::object items = take_tuple_apart_(tuple);
    items.is_none() ? add_items(Tag::kTuple, tuple) : add_items(Tag::kComposite, items);
  }

  void add_bytes(Tag tag, py::handle object, std::string_view bytes) {
    tree.add(tag, bytes);
    if (is_repeatable(tag, bytes.size())) note_end(object, 0);
  }

  void add_text(py::handle text) {
    // A character has at most 4 bytes.
    if (PyUnicode_GET_LENGTH(text.ptr()) >= Py_ssize_t{kLongBytes / 4} && add_again(text)) return;
    Py_ssize_t size = 0;
    if (const char* bytes = PyUnicode_AsUTF8AndSize(text.ptr(), &size)) {
      return add_bytes(Tag::kText, text, std::string_view(bytes, size));
    }
    PyErr_Clear();
    const py::object encoded =
        checked_object(PyUnicode_AsEncodedString(text.ptr(), "utf-8", "surrogatepass"));
    add_bytes(Tag::kText, text, encoded.cast<std::string_view>());
  }

  void add_int(py::handle number) {
    int overflow = 0;
    const int64_t small = PyLong_AsLongLongAndOverflow(number.ptr(), &overflow);
    if (!overflow) return tree.add(Tag::kInt, small);
    if (add_again(number)) return;
    const py::object digits = checked_object(PyNumber_ToBase(number.ptr(), 16));
    add_bytes(Tag::kHugeInt, number, digits.cast<std::string_view>());
  }

  void add_tensor(py::handle object, const at::Tensor& tensor) {
    if (add_again(object)) return;
    const auto [entry, is_new] =
        storage_index_.emplace(tensor.storage().unsafeGetStorageImpl(), storages.size());
    if (is_new) storages.push_back(tensor.storage());
    const uint32_t flags =
        TensorRecord::kParameter * is_parameter_class(py::type::handle_of(object)) |
        TensorRecord::kRequiresGrad * tensor.requires_grad() | lazy_bits_of(tensor);
    tree.add({entry->second, flags, static_cast<uint32_t>(tensor.scalar_type())},
             geometry_of(tensor));
    note_end(object, 0);
  }

  // These two walk a copy, since Python code runs meanwhile.
  void add_items(Tag tag, py::handle sequence) {
    const py::tuple items = checked_object(PySequence_Tuple(sequence.ptr()));
    begin(tag, items.size());
    for (size_t i = 0; i < items.size(); ++i) add_at({{}, i}, PyTuple_GET_ITEM(items.ptr(), i));
  }

  void add_dict(py::handle dict) {
    const py::list items = checked_object(PyMapping_Items(dict.ptr()));
    const bool ordered = PyODict_Check(dict.ptr());
    // An items() of its own may repeat a key.
    needs_trial |= !PyDict_CheckExact(dict.ptr()) && !PyODict_CheckExact(dict.ptr());
    begin(ordered ? Tag::kOrderedDict : Tag::kDict, 2 * items.size() + ordered);
    for (const py::handle item : items) {
      const auto [key, value] = item.cast<std::pair<py::object, py::object>>();
      // A subclass arrives as its base, which may hash otherwise or not at all.
      needs_trial |= !PyUnicode_CheckExact(key.ptr()) && !PyLong_CheckExact(key.ptr());
      add_at({key}, key);
      add_at({key}, value);
    }
    if (!ordered) return;
    // A state_dict keeps its modules' versions there.
    const py::str name("_metadata");
    add_at({name}, py::getattr(dict, name, py::none()));
  }

  void begin(Tag tag, size_t items) {
    reach_down(1);
    tree.add(tag, items);
  }

  void reach_down(size_t levels) {
    depth_reached_ = std::max(depth_reached_, path_.size() + levels);
    if (depth_reached_ <= Ticket::kDeepest) return;
    throw std::invalid_argument("share() takes " + std::to_string(Ticket::kDeepest) +
                                " levels of nesting, and this has more, or contains itself. "
                                "Flatten it.");
  }

  void add_at(Step step, py::handle object) {
    path_.push_back(step);
    add(object);
    path_.pop_back();
    check_ticket_size(tree.bytes().size(), storages.size());
  }

  bool add_again(py::handle object) {
    const auto entry = ended_index_.find(object.ptr());
    if (entry == ended_index_.end()) return false;
    reach_down(entry->second.levels);
    tree.add(Tag::kAgain, entry->second.index);
    return true;
  }

  void note_end(py::handle object, uint32_t levels) {
    ended_index_.emplace(object.ptr(), Ended{static_cast<uint32_t>(ended_.size()), levels});
    ended_.push_back(py::reinterpret_borrow<py::object>(object));
  }

  std::vector<Step> path_;
  // The deepest level so far, of the container that is being added.
  size_t depth_reached_ = 0;
  py::object take_tuple_apart_;
  ska::flat_hash_map<const void*, uint32_t> storage_index_;
  ska::flat_hash_map<const void*, Ended> ended_index_;
  // Kept, or a later object could get the address of one.
  std::vector<py::object> ended_;
};

// Does what the receiver will, while a refusal still costs nothing.
void check_it_can_be_rebuilt(const Flattener& flat) {
  try {
    build_tree(flat.tree.bytes(), flat.storages);
  } catch (py::error_already_set& error) {
    if (!error.matches(PyExc_Exception) || error.matches(PyExc_MemoryError)) throw;
    py::raise_from(error, PyExc_ValueError,
                   "receive() could not rebuild this, for the reason above. Give its dicts plain "
                   "keys, and send an unusual tensor as its dense parts.");
    throw py::error_already_set();
  }
}

py::bytes share(py::handle root, uint32_t reads, std::optional<double> ttl, size_t least_size) {
  Flattener flat(root);
  check_ticket_size(flat.tree.bytes().size(), flat.storages.size());
  if (flat.needs_trial) check_it_can_be_rebuilt(flat);
  Ticket ticket{{}, {}, flat.tree.bytes()};
  std::vector<c10::Storage> with_data, to_move;
  for (c10::Storage& storage : flat.storages) {
    const c10::Device device = storage.device();
    ticket.storages.push_back(
        {device.is_meta() ? StorageRecord::kMeta : index_of(device), storage.nbytes()});
    if (!ticket.storages.back().has_data()) continue;
    if (!is_shareable(storage)) {
      if (device.is_cpu()) to_move.push_back(storage);
      if (device.is_cuda())
        storage = structure_function("shareable_copy")(storage).cast<c10::Storage>();
    }
    with_data.push_back(std::move(storage));
  }
  make_shareable(to_move);
  return [&] {
    const GilRelease release;
    ticket.messages = send_storages(with_data, reads, from_optional_seconds(ttl));
    return ticket.encode(least_size);
  }();
}

}  // namespace

void bind_share(py::module_& module) {
  bind_storages(module);
  module.def("share", &share);
  module.def("storages_in", [](py::handle root) { return Flattener(root).storages; });
}

}  // namespace ipcrc
