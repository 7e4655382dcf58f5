// Our heaps as PyTorch's CUDA allocator.
#pragma once

#include "torch/compat/cuda_stock.h"

namespace ipcrc {

// What is installed along with the allocator.
struct Companions {
  bool workspaces = false;
  bool pinned = false;
  bool polls_streams = false;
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

// For a process that has CUDA memory of ours, once CUDA is initialised: see stock_relay.h.
void relay_unless_installed();

}  // namespace ipcrc
