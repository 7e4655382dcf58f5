// The usual case of reduce_tensor and rebuild_cuda_tensor. For any other, each returns None.

#include "torch/compat/python_objects.h"
#include "torch/compat/rebuild_arguments.h"
#include "torch/devices.h"
#include "torch/python/bindings.h"
#include "torch/python/storages.h"

namespace ipcrc {
namespace {

py::object tuple_of(PyTypeObject& type, at::IntArrayRef numbers) {
  py::object tuple = checked_object(type.tp_alloc(&type, std::ssize(numbers)));
  for (size_t i = 0; i < numbers.size(); ++i) {
    PyTuple_SET_ITEM(tuple.ptr(), i, py::int_(numbers[i]).release().ptr());
  }
  return tuple;
}

std::optional<int64_t> number_in(PyObject* object) {
  int overflow = 0;
  if (!PyLong_Check(object)) return std::nullopt;
  const int64_t number = PyLong_AsLongLongAndOverflow(object, &overflow);
  return overflow ? std::nullopt : std::optional(number);
}

std::optional<at::DimVector> numbers_in(PyObject* tuple) {
  if (!PyTuple_Check(tuple)) return std::nullopt;
  at::DimVector numbers;
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(tuple); ++i) {
    const std::optional<int64_t> number = number_in(PyTuple_GET_ITEM(tuple, i));
    if (!number) return std::nullopt;
    numbers.push_back(*number);
  }
  return numbers;
}

std::string_view bytes_in(PyObject* object) {
  if (!PyBytes_Check(object)) return {};
  return {PyBytes_AS_STRING(object), static_cast<size_t>(PyBytes_GET_SIZE(object))};
}

Message send_with_one_read(const c10::Storage& storage) {
  const GilRelease release;
  return std::move(send_storages({&storage, 1}, 1, std::nullopt)[0]);
}

py::object reduce(py::handle object, py::handle storage_class, bool plain_sizes) {
  const at::Tensor* tensor = plain_tensor(object);
  if (const at::Tensor* other = tensor ? nullptr : tensor_in(object.ptr());
      other && lacks_memory(*other)) {
    // PyTorch would send it, and the receiver would read memory that nobody has written.
    throw ShareError(ShareError::Kind::kOther,
                     "this tensor has no storage for its elements: its storage was resized to " +
                         std::to_string(other->storage().nbytes()) +
                         " bytes, as FSDP does between uses. Send it while it has its memory.");
  }
  if (tensor == nullptr || !is_shareable(tensor->storage())) return py::none();
  // PyTorch warns that hooks are not sent.
  if (tensor->requires_grad() && !object.attr("_backward_hooks").is_none()) return py::none();
  const c10::Storage storage = tensor->storage();
  const Message message = send_with_one_read(storage);
  const py::handle dtype = dtype_object(tensor->scalar_type());
  return py::make_tuple(py::type::handle_of(object),
                        tuple_of(plain_sizes ? PyTuple_Type : torch_size_class(), tensor->sizes()),
                        tuple_of(PyTuple_Type, tensor->strides()), tensor->storage_offset(),
                        storage_class, dtype, message.delivery.device_index,
                        py::bytes(message.encode_handle()), message.storage.size, 0,
                        tensor->requires_grad(), py::bytes(message.delivery.encode()),
                        lazy_bits_of(*tensor), py::bytes(), false);
}

py::object rebuild(const py::tuple& arguments, double timeout) {
  if (arguments.size() != kRebuildArguments) return py::none();
  const auto item = [&](RebuildArgument index) { return PyTuple_GET_ITEM(arguments.ptr(), index); };
  const auto sizes = numbers_in(item(kSizes)), strides = numbers_in(item(kStrides));
  const auto offset = number_in(item(kOffset)), device = number_in(item(kDevice));
  const auto lazy_bits = number_in(item(kLazyBits));
  const bool is_parameter = is_parameter_class(item(kClass));
  const std::optional<at::ScalarType> dtype = dtype_in(item(kDtype));
  if (!EnvelopeReader::recognizes(bytes_in(item(kHandle))) || !sizes || !strides || !offset ||
      !device || !lazy_bits || !dtype || c10::isQIntType(*dtype) ||
      !PyBool_Check(item(kRequiresGrad))) {
    return py::none();
  }

  const Message message = Message::decode(bytes_in(item(kHandle)), bytes_in(item(kDelivery)));
  const Geometry geometry{*sizes, *strides, *offset, c10::elementSize(*dtype)};
  require_in_range((*lazy_bits & ~int64_t{TensorRecord::kConjugate | TensorRecord::kNegative}) ==
                   0);
  const uint32_t flags = *lazy_bits | TensorRecord::kParameter * is_parameter |
                         TensorRecord::kRequiresGrad * (item(kRequiresGrad) == Py_True);
  check_tensor(*dtype, geometry, flags, message.storage.size);
  require_in_range(*device >= Driver::kHostIndex && *device <= INT8_MAX);
  auto refs = open_messages({&message, 1}, timeout, static_cast<int>(*device));
  return make_tensor(shared_storage_for(std::move(refs[0])), *dtype, geometry, flags);
}

}  // namespace

void bind_reducers(py::module_& module) {
  module.def("reduce", &reduce);
  module.def("rebuild", &rebuild);
  module.def("send_storage", [](const c10::Storage& storage) {
    const Message message = send_with_one_read(storage);
    return py::make_tuple(py::bytes(message.encode_handle()), py::bytes(message.delivery.encode()));
  });
  module.def("mark_queue_thread", &mark_queue_thread);
  module.def("sent_only_into_queues", &sent_only_into_queues);
#ifdef IPCRC_WITH_CUDA
  bind_stream_order(module);
#endif
}

}  // namespace ipcrc
