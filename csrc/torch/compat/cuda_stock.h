// The interface of PyTorch's CUDA allocators, under a short name.
#pragma once

#include <c10/cuda/CUDACachingAllocator.h>

namespace ipcrc {

namespace cca = c10::cuda::CUDACachingAllocator;

// PyTorch never destroys the default stream or those of its pool. Any other's id is its address.
inline bool is_pytorchs_own(c10::cuda::CUDAStream stream) {
  return stream.id() == 0 || stream.id() % 2 != 0;
}

}  // namespace ipcrc
