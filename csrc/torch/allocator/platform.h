// What the runtime needs of a CUDA build of torch.
#pragma once

#include "runtime/platform.h"

namespace ipcrc {

std::unique_ptr<Platform> make_cuda_platform();

}  // namespace ipcrc
