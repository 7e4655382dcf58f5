// From a ticket to the structure of tensors. Nothing here unpickles, or imports what a ticket
// names.

#include <array>
#include <bit>

#include "ipc/wire/ticket_decoder.h"
#include "torch/current_region.h"
#include "torch/devices.h"
#include "torch/python/bindings.h"
#include "torch/python/storages.h"

namespace ipcrc {
namespace {

at::ScalarType dtype_of(TensorRecord tensor) {
  return static_cast<at::ScalarType>(std::min<uint32_t>(tensor.dtype, INT8_MAX));
}

// Makes the Python objects of a checked tree.
class Builder {
 public:
  Builder(std::string_view tree, std::span<const c10::Storage> storages)
      : tree_(tree), storages_(storages) {}

  py::object next() {
    return tree_.next([this](const TreeReader::Item& item) { return build(item); });
  }

 private:
  py::object build(const TreeReader::Item& item) {
    switch (item.tag) {
      case Tag::kNone:
        return py::none();
      case Tag::kBool:
        return py::bool_(item.number != 0);
      case Tag::kInt:
        return py::int_(static_cast<int64_t>(item.number));
      case Tag::kFloat:
        return py::float_(std::bit_cast<double>(item.number));
      case Tag::kRepeat:
        break;  // TreeDecoder resolves these.
      case Tag::kHugeInt:
        return checked_object(PyLong_FromString(std::string(item.bytes).c_str(), nullptr, 16));
      case Tag::kText:
        return checked_object(
            PyUnicode_DecodeUTF8(item.bytes.data(), std::ssize(item.bytes), "surrogatepass"));
      case Tag::kBytes:
        return py::bytes(item.bytes);
      case Tag::kList:
        return next_items(item.number);
      case Tag::kTuple:
        return py::tuple(next_items(item.number));
      case Tag::kDict:
        return fill(py::dict(), item.number);
      case Tag::kOrderedDict:
        return next_ordered_dict(item.number);
      case Tag::kComposite:
        return next_composite(item.number);
      case Tag::kTensor:
        return tensor_from(item);
    }
    throw bad_message("has a value that is out of range");
  }

  py::object next_composite(size_t items) {
    if (!assembler_) assembler_ = structure_function("Assembler")();
    return assembler_(next_items(items));
  }

  py::list next_items(size_t count) {
    py::list items;
    while (count-- > 0) items.append(next());
    return items;
  }

  py::object fill(py::object dict, size_t items) {
    for (size_t i = 0; i < items / 2; ++i) {
      const py::object key = next();
      dict[key] = next();
    }
    if (py::len(dict) != items / 2) {
      py::set_error(PyExc_ValueError, "two keys of a dict are equal as plain values");
      throw py::error_already_set();
    }
    return dict;
  }

  py::object next_ordered_dict(size_t items) {
    const py::object dict = fill(checked_object(PyODict_New()), items);
    if (const py::object metadata = next(); !metadata.is_none()) dict.attr("_metadata") = metadata;
    return dict;
  }

  py::object tensor_from(const TreeReader::Item& item) {
    const c10::Storage& storage = storages_[item.tensor.storage];
    check_tensor(dtype_of(item.tensor), item.geometry, item.tensor.flags, storage.nbytes());
    return make_tensor(storage, dtype_of(item.tensor), item.geometry, item.tensor.flags);
  }

  TreeDecoder<py::object> tree_;
  const std::span<const c10::Storage> storages_;
  py::object assembler_;
};

Ticket decode_ticket(const py::bytes& data) {
  const std::string_view bytes = data;
  const GilRelease release;
  return Ticket::decode(bytes);
}

py::object build_received(std::string_view tree, std::span<const c10::Storage> storages) {
  try {
    return build_tree(tree, storages);
  } catch (const py::error_already_set& error) {
    if (error.matches(py::module_::import("torch_ipcrc._errors").attr("IpcError"))) throw;
    // A malformed ticket causes these. Any other exception is the program's own, such as one from a
    // signal handler.
    const std::array kinds{PyExc_TypeError,      PyExc_ValueError,      PyExc_LookupError,
                           PyExc_AttributeError, PyExc_ArithmeticError, PyExc_AssertionError,
                           PyExc_RuntimeError};
    if (std::ranges::none_of(kinds, [&](PyObject* kind) { return error.matches(kind); })) throw;
  } catch (const c10::Error&) {
  }
  throw bad_message("is malformed");
}

// The steps of receive_ticket(). Those that may wait release the GIL.
struct PythonReceiver {
  using Storage = c10::Storage;

  Node::HoldRefs open_unspent(std::span<const Message> messages) const {
    start_cuda_for(messages);
    const GilRelease release;
    return node().open_unspent(messages, from_seconds(timeout), std::nullopt, {region});
  }

  Storage storage_on(std::unique_ptr<HoldRef> ref) const {
    return received_storage_for(std::move(ref));
  }

  Storage storage_without_data(StorageRecord record) const {
    return structure_function("without_data")(record.device, record.nbytes).cast<Storage>();
  }

  py::object build(std::string_view tree, std::span<const Storage> storages) const {
    py::object structure = build_received(tree, storages);
    return finish.is_none() ? structure : finish(structure);
  }

  void spend(std::span<const Message> messages, bool strict) const {
    if (!spends) return;
    const GilRelease release;
    node().spend(messages, strict, from_seconds(timeout));
  }

  double timeout;
  py::handle finish;
  const Region* region = &CurrentRegion::without_saver();
  bool spends = true;
};

// Returns the structure, or `finish(structure)` unless `finish` is None.
py::object receive(const py::bytes& data, double timeout, py::handle finish) {
  return receive_ticket(decode_ticket(data), PythonReceiver{timeout, finish});
}

// The sizes, strides and dtype of a ticket that is one plain tensor, and its device's index.
py::object describe_ticket(const py::bytes& data) {
  const Ticket ticket = decode_ticket(data);
  TreeReader tree(ticket.tree);
  const TreeReader::Item item = tree.next();
  if (item.tag != Tag::kTensor ||
      item.tensor.flags & (TensorRecord::kConjugate | TensorRecord::kNegative)) {
    return py::none();
  }
  const StorageRecord storage = ticket.storages[item.tensor.storage];
  check_tensor(dtype_of(item.tensor), item.geometry, item.tensor.flags, storage.nbytes);
  const auto list = [](std::span<const int64_t> numbers) {
    return std::vector(numbers.begin(), numbers.end());
  };
  return py::make_tuple(list(item.geometry.sizes), list(item.geometry.strides),
                        dtype_of(item.tensor), storage.device);
}

}  // namespace

py::object build_tree(std::string_view tree, std::span<const c10::Storage> storages) {
  return Builder(tree, storages).next();
}

py::object open_unspent_ticket(const Ticket& ticket, double timeout, const Region* region) {
  return receive_ticket(ticket, PythonReceiver{timeout, Py_None, region, /*spends=*/false});
}

void bind_receive(py::module_& module) {
  module.def("receive", &receive);
  module.def("describe_ticket", &describe_ticket);
  module.def("deliveries_in", [](const py::bytes& data) {
    py::list deliveries;
    const Ticket ticket = decode_ticket(data);
    for (const Message& message : ticket.messages) {
      deliveries.append(py::bytes(message.delivery.encode()));
    }
    return py::make_tuple(deliveries, ticket.strict);
  });
}

}  // namespace ipcrc
