// The parts of the module that torch_ipcrc/_native.pyi describes. Whatever may wait does so without
// the GIL.
#pragma once

#include <torch/csrc/utils/pybind.h>

namespace ipcrc {

namespace py = pybind11;

using WithoutGil = py::call_guard<py::gil_scoped_release>;

// Only with a CUDA build of torch.
void bind_cuda(py::module_& module);

}  // namespace ipcrc
