// Allocates and frees CUDA blocks for PyTorch, and tells its profiler, sanitizer and observers.
#pragma once

#include "heap/heap.h"
#include "torch/compat/cuda_stock.h"
#include "torch/current_region.h"

namespace ipcrc {

// The current device, for a thread that is about to allocate on it.
c10::DeviceIndex allocating_device();
Heap& cuda_heap(c10::DeviceIndex device);

// Heap's look-ups find host and pinned memory too, which a CUDA allocator must not take for its
// own.
bool is_in_host_heap(const void* pointer);
std::optional<BlockView> cuda_block_around(const void* pointer);

// Null for 0 bytes. Throws c10::OutOfMemoryError.
void* allocate_cuda(c10::DeviceIndex device, size_t size, cudaStream_t stream,
                    Placement placement = Placement::kAnywhere,
                    const Region& region = CurrentRegion::get());
void* allocate_cuda_at(c10::DeviceIndex device, void* address, size_t size, cudaStream_t stream);
// Throws if `pointer` is not a live block.
void free_cuda_or_throw(void* pointer);
// The deleter of every CUDA block, the stock allocator's included. Its context is the block's
// address.
void free_cuda(void* pointer) noexcept;

inline c10::DataPtr cuda_data(void* block, c10::DeviceIndex device) {
  return {block, block, &free_cuda, {c10::kCUDA, device}};
}

// What the allocator and the relay both do.
void begin_route(c10::DeviceIndex device, PoolId pool, std::function<bool(cudaStream_t)> filter);
bool end_route(c10::DeviceIndex device, PoolId pool);
void release_pool(c10::DeviceIndex device, PoolId pool);
void empty_cache(PoolId only);
// Without peer access, only the peer form of a copy takes mapped memory between devices.
cudaError_t copy_mapped(void* to, int to_device, const void* from, int from_device, size_t size,
                        cudaStream_t stream, bool peer_access);

// Returns false if the memory belongs to none of our heaps and none of our peers.
bool record_stream_if_ours(const c10::DataPtr& data, c10::cuda::CUDAStream stream);

// `if_over_limit` is for those that hear only of requests which the memory fraction refused.
void add_out_of_memory_observer(cca::OutOfMemoryObserver observer, bool if_over_limit = false);

}  // namespace ipcrc
