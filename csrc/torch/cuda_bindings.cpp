#include "torch/bindings.h"
#include "torch/cuda_allocator.h"

namespace ipcrc {

void bind_cuda(py::module_& module) {
  module.def("allocator", &cuda_allocator);
  module.def("is_installed", &is_installed);
  module.def("can_install", &can_install);
}

}  // namespace ipcrc
