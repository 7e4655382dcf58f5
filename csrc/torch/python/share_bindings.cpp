// From a structure of tensors to a ticket. What is not a plain value, container or tensor goes to
// _sharing/_structure.py, which takes it apart or says why it can't be sent.
#include <c10/util/flat_hash_map.h>

#include <bit>

#include "ipc/wire/ticket_encoder.h"
#include "torch/compat/python_objects.h"
#include "torch/devices.h"
#include "torch/python/bindings.h"
#include "torch/python/storages.h"

namespace ipcrc {
namespace {

// What TicketEncoder needs to know of Python's objects and PyTorch's storages.
struct PythonSource {
  using Handle = py::handle;
  using Owned = py::object;
  using Storage = c10::Storage;
  template <class Value>
  using Map = ska::flat_hash_map<const void*, Value>;

  static Owned own(Handle object) { return py::reinterpret_borrow<py::object>(object); }
  static const void* identity(Handle object) { return object.ptr(); }
  static const void* identity(const Storage& storage) { return storage.unsafeGetStorageImpl(); }
  static StorageRecord record_of(const Storage& storage) {
    const c10::Device device = storage.device();
    return {device.is_meta() ? StorageRecord::kMeta : index_of(device), storage.nbytes()};
  }
};

// Walks a Python structure into a TicketEncoder. It changes no tensor, so that a refusal leaves
// everything as it was.
class Flattener {
 public:
  explicit Flattener(py::handle root) { add(root); }

  TicketEncoder<PythonSource> encoder;
  // Whether the structure has a part that PyTorch or Python could refuse to put together again.
  bool needs_trial = false;

 private:
  // A dict's key, or else a place in a sequence.
  struct PathEntry {
    py::handle key;
    size_t index = 0;
  };

  void add(py::handle object) {
    PyObject* raw = object.ptr();
    if (PyUnicode_CheckExact(raw)) return add_text(object);
    if (const at::Tensor* tensor = plain_tensor(object)) return add_tensor(object, *tensor);
    if (is_registered(object)) return encoder.add_repeat(object) ? void() : add_composite(object);
    if (PyUnicode_Check(raw)) return add_text(object);
    if (object.is_none()) return encoder.add_none();
    if (PyBool_Check(raw)) return encoder.add_number(Tag::kBool, raw == Py_True);
    if (PyLong_Check(raw)) return add_int(object);
    if (PyFloat_Check(raw)) {
      return encoder.add_number(Tag::kFloat, std::bit_cast<uint64_t>(PyFloat_AS_DOUBLE(raw)));
    }
    if (encoder.add_repeat(object)) return;
    if (PyBytes_Check(raw)) {
      return encoder.add_bytes(Tag::kBytes, object, object.cast<std::string_view>());
    }
    if (PyDict_Check(raw)) return add_dict(object);
    if (PyList_Check(raw)) return add_sequence(Tag::kList, object, object);
    if (PyTuple_CheckExact(raw)) return add_sequence(Tag::kTuple, object, object);
    if (PyTuple_Check(raw)) return add_tuple_subclass(object);
    add_composite(object);
  }

  // A subclass of a plain value or container travels as its base, unless it is registered.
  bool is_registered(py::handle object) {
    if (!PyType_HasFeature(Py_TYPE(object.ptr()), Py_TPFLAGS_HEAPTYPE)) return false;
    if (!registered_) registered_ = structure_function("REGISTERED");
    return py::reinterpret_borrow<py::dict>(registered_).contains(py::type::handle_of(object));
  }

  void add_composite(py::handle object) {
    py::list path;
    for (const auto& [key, index] : path_) key ? path.append(key) : path.append(index);
    add_sequence(Tag::kComposite, object, structure_function("take_apart")(object, path));
    needs_trial = true;
  }

  void add_tuple_subclass(py::handle tuple) {
    if (!take_tuple_apart_) take_tuple_apart_ = structure_function("NamedTuples")();
    const py::object parts = take_tuple_apart_(tuple);
    parts.is_none() ? add_sequence(Tag::kTuple, tuple, tuple)
                    : add_sequence(Tag::kComposite, tuple, parts);
  }

  void add_text(py::handle text) {
    if (encoder.text_may_repeat(PyUnicode_GET_LENGTH(text.ptr())) && encoder.add_repeat(text)) {
      return;
    }
    Py_ssize_t size = 0;
    if (const char* bytes = PyUnicode_AsUTF8AndSize(text.ptr(), &size)) {
      return encoder.add_bytes(Tag::kText, text, std::string_view(bytes, size));
    }
    PyErr_Clear();
    const py::object encoded =
        checked_object(PyUnicode_AsEncodedString(text.ptr(), "utf-8", "surrogatepass"));
    encoder.add_bytes(Tag::kText, text, encoded.cast<std::string_view>());
  }

  void add_int(py::handle number) {
    int overflow = 0;
    const int64_t small = PyLong_AsLongLongAndOverflow(number.ptr(), &overflow);
    if (!overflow) return encoder.add_number(Tag::kInt, small);
    if (encoder.add_repeat(number)) return;
    const py::object digits = checked_object(PyNumber_ToBase(number.ptr(), 16));
    encoder.add_bytes(Tag::kHugeInt, number, digits.cast<std::string_view>());
  }

  void add_tensor(py::handle object, const at::Tensor& tensor) {
    if (encoder.add_repeat(object)) return;
    const uint32_t flags =
        TensorRecord::kParameter * is_parameter_class(py::type::handle_of(object)) |
        TensorRecord::kRequiresGrad * tensor.requires_grad() | lazy_bits_of(tensor);
    encoder.add_tensor(object, tensor.storage(), flags, static_cast<uint32_t>(tensor.scalar_type()),
                       geometry_of(tensor));
  }

  // This and add_dict() walk a copy, since Python code can change the original meanwhile.
  void add_sequence(Tag tag, py::handle object, py::handle sequence) {
    const py::tuple items = checked_object(PySequence_Tuple(sequence.ptr()));
    encoder.add_container(tag, object, items.size(), [&] {
      for (size_t i = 0; i < items.size(); ++i) add_at({{}, i}, PyTuple_GET_ITEM(items.ptr(), i));
    });
  }

  void add_dict(py::handle dict) {
    const py::list items = checked_object(PyMapping_Items(dict.ptr()));
    const bool ordered = PyODict_Check(dict.ptr());
    // A subclass's items() may repeat a key.
    needs_trial |= !PyDict_CheckExact(dict.ptr()) && !PyODict_CheckExact(dict.ptr());
    const Tag tag = ordered ? Tag::kOrderedDict : Tag::kDict;
    encoder.add_container(tag, dict, 2 * items.size() + ordered, [&] {
      for (const py::handle item : items) {
        const auto [key, value] = item.cast<std::pair<py::object, py::object>>();
        // A key of a subclass arrives as its base, which may hash otherwise or not at all.
        needs_trial |= !PyUnicode_CheckExact(key.ptr()) && !PyLong_CheckExact(key.ptr());
        add_at({key}, key);
        add_at({key}, value);
      }
      if (!ordered) return;
      // A state_dict keeps its modules' versions in this attribute.
      const py::str name("_metadata");
      add_at({name}, py::getattr(dict, name, py::none()));
    });
  }

  void add_at(PathEntry entry, py::handle object) {
    path_.push_back(entry);
    add(object);
    path_.pop_back();
  }

  // From the root to the object that is being added, for error messages.
  std::vector<PathEntry> path_;
  py::object take_tuple_apart_;
  py::object registered_;
};

// Does what the receiver will, while a refusal still costs nothing.
void check_it_can_be_rebuilt(const Flattener& flat) {
  try {
    build_tree(flat.encoder.tree(), flat.encoder.storages());
  } catch (py::error_already_set& error) {
    if (!error.matches(PyExc_Exception) || error.matches(PyExc_MemoryError)) throw;
    py::raise_from(error, PyExc_ValueError,
                   "receive() could not rebuild this, for the reason above. Give its dicts plain "
                   "keys, and send an unusual tensor as its dense parts.");
    throw py::error_already_set();
  }
}

py::bytes share(py::handle root, uint32_t reads, std::optional<double> ttl, size_t least_size,
                bool strict) {
  Flattener flat(root);
  if (flat.needs_trial) check_it_can_be_rebuilt(flat);
  auto draft = flat.encoder.finish();
  std::vector<c10::Storage> to_move;
  for (c10::Storage& storage : draft.to_send) {
    if (is_shareable(storage)) continue;
    if (storage.device().is_cpu()) {
      to_move.push_back(storage);
    } else if (storage.device().is_cuda()) {
      storage = structure_function("shareable_copy")(storage).cast<c10::Storage>();
    }
  }
  make_shareable(to_move);
  return [&] {
    const GilRelease release;
    draft.ticket.messages = send_storages(draft.to_send, reads, from_optional_seconds(ttl));
    draft.ticket.strict = strict;
    return draft.ticket.encode(least_size);
  }();
}

}  // namespace

void bind_share(py::module_& module) {
  bind_storages(module);
  module.def("share", &share);
  module.def("storages_in", [](py::handle root) { return Flattener(root).encoder.storages(); });
}

}  // namespace ipcrc
