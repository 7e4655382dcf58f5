#pragma once

#include "window/channel.h"

namespace ipcrc {

// The GPU's context must be current for this, and for each use of the result, which lasts for good.
Kernels& cuda_kernels(int device_index);

}  // namespace ipcrc
