// The interface of PyTorch's CUDA allocators, under a short name, and the internals around it.
#pragma once

#include <c10/cuda/CUDACachingAllocator.h>

#include "torch/compat/check.h"

namespace ipcrc {

namespace cca = c10::cuda::CUDACachingAllocator;

extern Check stream_ids_check;

// Whether `stream` is the default stream or one of PyTorch's pool, which are never destroyed. The
// id of any other is its address, which is even.
inline bool is_pytorchs_own(c10::cuda::CUDAStream stream) {
  if (!stream_ids_check.passes()) return stream.stream() == nullptr;
  return stream.id() == 0 || stream.id() % 2 != 0;
}

// That of the thread's current stream. CUDAStream::stream() takes a twentieth of an allocation, so
// its answers for small ids are kept. Relaxed: each entry only ever has one value.
inline cudaStream_t current_stream_handle(c10::DeviceIndex device) {
  static constexpr size_t kDevices = 16, kIds = 1024;
  static std::atomic<cudaStream_t> handles[kDevices][kIds];
  const c10::cuda::CUDAStream stream = c10::cuda::getCurrentCUDAStream(device);
  const auto id = static_cast<size_t>(stream.id());
  if (id == 0) return nullptr;
  if (id >= kIds || static_cast<size_t>(device) >= kDevices) return stream.stream();
  cudaStream_t handle = handles[device][id].load(std::memory_order_relaxed);
  if (!handle) handles[device][id].store(handle = stream.stream(), std::memory_order_relaxed);
  return handle;
}

// Unlike change_current_allocator(), this works after CUDA has started. `allocator` must have been
// initialised, and allocator_interface_check must have passed.
void put_in_charge(cca::CUDAAllocator& allocator);

// Whether the calling thread is one of the autograd engine's. A wrong "no" is safe: it only keeps a
// cleared workspace reserved for longer.
bool has_autograd_thread_name();

}  // namespace ipcrc
