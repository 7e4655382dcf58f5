// Between Python's tensors and geometries on a storage, without the dispatcher.
#include <c10/util/safe_numerics.h>

#include "torch/compat/python_objects.h"
#include "torch/python/bindings.h"

namespace ipcrc {

namespace {

bool is_dense(const at::Tensor& tensor) {
  return tensor.layout() == at::kStrided && !tensor.is_nested() && !tensor.is_quantized() &&
         !tensor._is_zerotensor() && tensor.has_storage() &&
         !tensor.key_set().has(c10::DispatchKey::Functionalize) &&
         (tensor.is_cuda() || tensor.is_cpu() || tensor.is_meta());
}

}  // namespace

const at::Tensor* plain_tensor(py::handle object) {
  const at::Tensor* exact = exact_tensor_in(object.ptr());
  if (exact == nullptr) return nullptr;
  const at::Tensor& tensor = *exact;
  const bool plain = is_dense(tensor) && (!tensor.requires_grad() || tensor.is_leaf()) &&
                     geometry_of(tensor).fits_in(tensor.storage().nbytes());
  return plain ? &tensor : nullptr;
}

bool lacks_memory(const at::Tensor& tensor) {
  return !tensor.key_set().has(c10::DispatchKey::Python) && is_dense(tensor) && !tensor.is_meta() &&
         !geometry_of(tensor).fits_in(tensor.storage().nbytes());
}

uint32_t lazy_bits_of(const at::Tensor& tensor) {
  return TensorRecord::kConjugate * tensor.is_conj() | TensorRecord::kNegative * tensor.is_neg();
}

Geometry geometry_of(const at::Tensor& tensor) {
  return {tensor.sizes(), tensor.strides(), tensor.storage_offset(), tensor.itemsize()};
}

void check_tensor(at::ScalarType dtype, const Geometry& geometry, uint32_t flags, size_t nbytes) {
  require_in_range(dtype >= at::kByte && dtype < at::ScalarType::Undefined &&
                   !c10::isQIntType(dtype) && c10::elementSize(dtype) == geometry.element_size &&
                   geometry.fits_in(nbytes));
  // PyTorch multiplies the sizes even if one of them is 0.
  uint64_t elements = 0;
  require_in_range(
      !c10::safe_multiplies_u64(geometry.sizes.begin(), geometry.sizes.end(), &elements));
  require_in_range(!(flags & TensorRecord::kRequiresGrad) || c10::isFloatingType(dtype) ||
                   c10::isComplexType(dtype));
}

py::object make_tensor(c10::Storage storage, at::ScalarType dtype, const Geometry& geometry,
                       uint32_t flags) {
  const size_t dims = geometry.sizes.size();
  at::TensorBase tensor = tensor_on(std::move(storage), dtype, {geometry.sizes.data(), dims},
                                    {geometry.strides.data(), dims}, geometry.offset);
  if (flags & TensorRecord::kConjugate) tensor._set_conj(true);
  if (flags & TensorRecord::kNegative) tensor._set_neg(true);
  if (flags & TensorRecord::kRequiresGrad) tensor.set_requires_grad(true);
  return checked_object(wrap_tensor(std::move(tensor), flags & TensorRecord::kParameter));
}

}  // namespace ipcrc
