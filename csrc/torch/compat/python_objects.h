// PyTorch's Python objects, read and made without a call into Python. All of it needs the GIL.
//
// It is all inline because only the bindings' unit of the compile parses these headers.
#pragma once

#include <ATen/ops/empty.h>
#include <torch/csrc/Dtype.h>
#include <torch/csrc/DynamicTypes.h>
#include <torch/csrc/Size.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/device_lazy_init.h>

#include "torch/compat/check.h"

namespace ipcrc {

// Null unless `object` is a Tensor or a Parameter, and not of a subclass.
inline const at::Tensor* exact_tensor_in(PyObject* object) {
  return THPVariable_CheckExact(object) ? &THPVariable_Unpack(object) : nullptr;
}

// Null unless `object` is a tensor.
inline const at::Tensor* tensor_in(PyObject* object) {
  return THPVariable_Check(object) ? &THPVariable_Unpack(object) : nullptr;
}

inline bool is_parameter_class(pybind11::handle type) {
  return type.ptr() == ParameterClass;
}

// A new reference, or null with an error set.
inline PyObject* wrap_tensor(at::TensorBase tensor, bool as_parameter) {
  return as_parameter ? THPVariable_Wrap(tensor, reinterpret_cast<PyTypeObject*>(ParameterClass))
                      : THPVariable_Wrap(std::move(tensor));
}

inline std::optional<at::ScalarType> dtype_in(PyObject* object) {
  if (!THPDtype_Check(object)) return std::nullopt;
  return reinterpret_cast<THPDtype*>(object)->scalar_type;
}

inline pybind11::handle dtype_object(at::ScalarType dtype) {
  return reinterpret_cast<PyObject*>(torch::getTHPDtype(dtype));
}

// torch.Size, which is a tuple and has nothing else.
inline PyTypeObject& torch_size_class() {
  return THPSizeType;
}

inline void start_cuda() {
  torch::utils::device_lazy_init(at::kCUDA);
}

inline bool was_forked_after_cuda_started() {
  return torch::utils::is_device_in_bad_fork(at::kCUDA);
}

inline at::TensorBase tensor_without_dispatcher(c10::Storage storage, at::ScalarType dtype) {
  const c10::DispatchKeySet keys(c10::computeDispatchKey(dtype, at::kStrided, storage.device()));
  return at::detail::make_tensor_base<c10::TensorImpl>(std::move(storage), keys,
                                                       c10::scalarTypeToTypeMeta(dtype));
}

// Run it at import: later, a mode of the program's could change what at::empty() returns.
inline constinit Check tensor_building_check{
    "how a tensor is built on a storage",
    "received tensors are built through the dispatcher, which is slower", []() -> Check::Failure {
      const at::Tensor theirs = at::empty({0}, at::TensorOptions(at::kCPU).dtype(at::kFloat));
      const at::TensorBase ours = tensor_without_dispatcher(theirs.storage(), at::kFloat);
      if (ours.key_set() == theirs.key_set() &&
          typeid(*ours.unsafeGetTensorImpl()) == typeid(*theirs.unsafeGetTensorImpl())) {
        return std::nullopt;
      }
      return "it differs from one that torch.empty() makes";
    }};

// The geometry must fit in the storage.
inline at::TensorBase tensor_on(c10::Storage storage, at::ScalarType dtype, at::IntArrayRef sizes,
                                at::IntArrayRef strides, int64_t offset) {
  if (!tensor_building_check.passes()) {
    const at::Tensor tensor = at::empty({0}, at::TensorOptions(storage.device()).dtype(dtype));
    return tensor.set_(std::move(storage), offset, sizes, strides);
  }
  at::TensorBase tensor = tensor_without_dispatcher(std::move(storage), dtype);
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides, offset);
  return tensor;
}

}  // namespace ipcrc
