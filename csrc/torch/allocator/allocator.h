// Our heaps as PyTorch's CUDA allocator.
#pragma once

#include "heap/pool_id.h"
#include "torch/compat/cuda_stock.h"

namespace ipcrc {

// What is installed along with the allocator.
struct Companions {
  bool workspaces = false;
  bool pinned = false;
};

// Called once, at import.
void configure_cuda(Companions companions);
// The allocator does this when CUDA starts, but memory can be pinned before that.
void install_companions();

// The one instance, a CUDAPluggableAllocator. Making it creates no CUDA context.
const std::shared_ptr<cca::CUDAAllocator>& cuda_allocator();
bool is_installed();
// PyTorch lets an allocator be swapped only until it is first used.
bool can_install();

// What the allocator and the relay both do.
void begin_route(c10::DeviceIndex device, PoolId pool, std::function<bool(cudaStream_t)> filter);
bool end_route(c10::DeviceIndex device, PoolId pool);
void release_pool(c10::DeviceIndex device, PoolId pool);

}  // namespace ipcrc
