// What torch_ipcrc/integrations/memory_saver.py needs beyond the public calls.
#include <torch/csrc/cuda/CUDAPluggableAllocator.h>

#include "runtime/sleep.h"
#include "torch/allocator/allocator.h"
#include "torch/allocator/malloc_hook.h"
#include "torch/current_region.h"
#include "torch/python/bindings.h"

namespace ipcrc {
namespace {

// Relaxed: it orders nothing.
std::atomic<size_t> margin_bytes = 0;

size_t margin_of_thread() {
  const Region* region = &CurrentRegion::get();
  const bool is_savers =
      region != &kClassicDefaultRegion && region != &CurrentRegion::without_saver();
  return is_savers ? margin_bytes.load(std::memory_order_relaxed) : 0;
}

// A MemPool with this allocator gets its memory through the preloaded hook.
std::shared_ptr<c10::cuda::CUDACachingAllocator::CUDAAllocator> cuda_malloc_allocator() {
  return std::make_shared<torch::cuda::CUDAPluggableAllocator::CUDAPluggableAllocator>(
      [](size_t size, int, cudaStream_t) -> void* {
        void* block = nullptr;
        if (cudaMalloc(&block, size) == cudaSuccess) return block;
        (void)cudaGetLastError();
        return nullptr;
      },
      [](void* block, size_t, int, cudaStream_t) { (void)cudaFree(block); });
}

// Nothing for another allocator's memory.
std::optional<bool> is_asleep(const c10::Storage& storage) {
  const Range bytes = bytes_of(storage);
  if (const auto block = sleep_at(bytes.start)) return block->sleep != Sleep::kAwake;
  return runtime().can_send(bytes) ? std::optional(false) : std::nullopt;
}

std::optional<c10::Storage> retained_backup(const c10::Storage& storage) {
  const Range bytes = bytes_of(storage);
  Heap* heap = Heap::of(bytes.start);
  std::optional<Backup::View> view;
  if (heap != nullptr) view = runtime().sleeper(*heap).view_of_last_sleep(bytes);
  if (!view) return std::nullopt;
  using Token = std::shared_ptr<void>;
  c10::DataPtr data(
      pointer_at(view->on_host), new Token(std::move(view->token)),
      [](void* token) { delete static_cast<Token*>(token); }, c10::kCPU);
  return c10::Storage(c10::Storage::use_byte_size_t(), bytes.size, std::move(data));
}

}  // namespace

void bind_memory_saver(py::module_& module) {
  module.def("accept_memory_saver_hook", &accept_memory_saver_hook);
  module.def("mark_region_as_savers", &CurrentRegion::mark_as_savers);
  module.def("share_graph_pools_of_region", [] {
    CurrentRegion::get().shares_graph_pools.store(true, std::memory_order_relaxed);
  });
  module.def("extend_region_to_process",
             [] { CurrentRegion::enter_with_whole_process(CurrentRegion::get()); });
  module.def("set_saver_margin", [](size_t bytes) {
    margin_bytes.store(bytes, std::memory_order_relaxed);
    Supply::set_margin_source(&margin_of_thread);
  });
  module.def("cuda_malloc_allocator", &cuda_malloc_allocator);
  module.def("is_asleep", &is_asleep, WithoutGil());
  module.def("retained_backup", &retained_backup, WithoutGil());
}

}  // namespace ipcrc
