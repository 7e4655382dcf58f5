// The interface of PyTorch's CUDA allocators, under a short name.
#pragma once

#include <c10/cuda/CUDACachingAllocator.h>

namespace ipcrc {

namespace cca = c10::cuda::CUDACachingAllocator;

}  // namespace ipcrc
