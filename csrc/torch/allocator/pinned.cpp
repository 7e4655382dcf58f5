#include "torch/allocator/pinned.h"

#include <ATen/core/CachingHostAllocator.h>
#include <c10/cuda/CUDAStream.h>

#include "heap/snapshot.h"
#include "pinned/pinned_heap.h"
#include "torch/allocator/history.h"
#include "torch/compat/cuda_fields.h"
#include "torch/compat/cuda_stock.h"
#include "torch/compat/versions.h"
#include "torch/devices.h"

namespace ipcrc {
namespace {

// For a heap that is yet to be made. Relaxed: it orders nothing.
std::atomic<size_t> first_idle_limit = PinnedHeap::kNoLimit;

PinnedHeap* pinned_heap_if_made() {
  Runtime* made = find_runtime();
  return made ? made->find_pinned_heap() : nullptr;
}

PinnedHeap& pinned_heap() {
  if (PinnedHeap* existing = pinned_heap_if_made()) return *existing;
  // Any context will do, and a new one would cost its GPU hundreds of MiB.
  const std::optional<c10::DeviceIndex> used = c10::cuda::getDeviceIndexWithPrimaryContext();
  return runtime().pinned_heap(driver_at(used ? *used : c10::cuda::current_device()),
                               first_idle_limit.load(std::memory_order_relaxed));
}

void free_pinned(void* block) noexcept {
  try {
    if (PinnedHeap* heap = pinned_heap_if_made()) heap->free(address_of(block));
  } catch (...) {
    // The device is broken or going away. The block is never reused, which is safe.
  }
}

Stream stream_of(c10::cuda::CUDAStream stream) {
  return {&driver_at(stream.device_index()), stream.stream(), is_pytorchs_own(stream)};
}

void add_count(at::Stat& to, const Reading& count) {
  to.current += count.current;
  to.peak += count.peak;
  to.allocated += count.raised;
  to.freed += count.lowered;
}

void add_timing(at::DurationStat& to, const PinnedMemory::Timing& timing) {
  const auto microseconds = [](Duration time) { return time / std::chrono::microseconds(1); };
  const int64_t shortest = microseconds(timing.shortest);
  if (to.min == 0 || (shortest != 0 && shortest < to.min)) to.min = shortest;
  to.max = std::max<int64_t>(to.max, microseconds(timing.longest));
  to.total += microseconds(timing.total);
  to.count += timing.count;
}

#if IPCRC_HAS_PINNED_HISTORY
// PyTorch's host segments have no blocks inside, so each of our blocks is listed as one.
void add_segments(std::vector<at::HostSegmentInfo>& to, PinnedHeap& heap) {
  for (const SegmentView& segment : snapshot(heap.heap())) {
    Address address = segment.range.start;
    for (const SegmentView::Part& block : segment.blocks) {
      at::HostSegmentInfo& info = to.emplace_back();
      info.address = std::exchange(address, address + block.size);
      info.size = block.size;
      info.allocated = block.allocated;
      info.active = block.active;
      info.context_when_allocated = context_of(block.stack);
      set_requested_size(info, block.requested);
    }
  }
}
#endif

class PinnedAllocator final : public at::HostAllocator {
 public:
  // `previous` still looks after what it has handed out.
  explicit PinnedAllocator(at::HostAllocator& previous) : previous_(previous) {}

  c10::DataPtr allocate(size_t size) override {
    if (IPCRC_HAS_HOST_POOLS && host_pools_entered_ > 0) return previous_.allocate(size);
    if (size == 0) return {nullptr, nullptr, &free_pinned, c10::kCPU};
    PinnedHeap& heap = pinned_heap();
    try {
      void* block =
          pointer_at(runtime().captures().any_under_way()
                         ? heap.allocate(size, stream_of(c10::cuda::getCurrentCUDAStream()))
                         : heap.allocate(size));
      return {block, block, &free_pinned, c10::kCPU};
    } catch (const OutOfPinnedMemory& error) {
      C10_THROW_ERROR(OutOfMemoryError, error.what());
    }
  }

  c10::DeleterFnPtr raw_deleter() const override { return &free_pinned; }
  void copy_data(void* to, const void* from, size_t size) const override {
    default_copy_data(to, from, size);
  }

  bool record_event(void* pointer, void* context, c10::Stream stream) override {
    if (PinnedHeap* heap = pinned_heap_if_made()) {
      // The context is the block's start, unless the memory has been wrapped anew, as NumPy does.
      const Stream used = stream_of(c10::cuda::CUDAStream(stream));
      for (const void* inside : {context, pointer}) {
        if (heap->record_stream(address_of(inside), used)) return true;
      }
    }
    return previous_.record_event(pointer, context, stream);
  }

  void empty_cache() override {
    if (PinnedHeap* heap = pinned_heap_if_made()) heap->empty_cache();
    previous_.empty_cache();
  }

  at::HostStats get_stats() override {
    at::HostStats stats = previous_.get_stats();
    const PinnedStats ours = pinned_stats();
    add_count(stats.active_requests, ours.active_blocks);
    add_count(stats.active_bytes, ours.active_bytes);
    add_count(stats.allocations, ours.extents);
    add_count(stats.allocated_bytes, ours.reserved_bytes);
    add_timing(stats.host_alloc_time, ours.pinning);
    add_timing(stats.host_free_time, ours.unpinning);
    stats.num_host_alloc += ours.extents.raised;
    stats.num_host_free += ours.extents.lowered;
    return stats;
  }

  void reset_accumulated_stats() override {
    if (PinnedHeap* heap = pinned_heap_if_made()) heap->reset_accumulated();
    previous_.reset_accumulated_stats();
  }
  void reset_peak_stats() override {
    if (PinnedHeap* heap = pinned_heap_if_made()) heap->reset_peaks();
    previous_.reset_peak_stats();
  }

  // The device's allocator hears of each of these too, and the runtime tells the pinned heap.
  // `previous_` needs them only for the blocks of its host pools.
  void begin_allocate_to_pool(c10::MempoolId_t pool,
                              std::function<bool(c10::Stream)> filter) override {
    if (IPCRC_HAS_HOST_POOLS) previous_.begin_allocate_to_pool(pool, std::move(filter));
  }
  void end_allocate_to_pool(c10::MempoolId_t pool) override {
    if (IPCRC_HAS_HOST_POOLS) previous_.end_allocate_to_pool(pool);
  }
  void release_pool(c10::MempoolId_t pool) override {
    if (IPCRC_HAS_HOST_POOLS) previous_.release_pool(pool);
  }

#if IPCRC_HAS_HOST_POOLS
  // A HostMemPool is left to PyTorch. Its purpose is that the thread which allocates a block also
  // touches it first, and so places it on its own NUMA node, which our extents would not do.
  void create_pool(c10::MempoolId_t pool) override { previous_.create_pool(pool); }
  bool retain_pool(c10::MempoolId_t pool) override { return previous_.retain_pool(pool); }
  bool is_host_mem_pool(c10::MempoolId_t pool) override { return previous_.is_host_mem_pool(pool); }
  int get_pool_use_count(c10::MempoolId_t pool) override {
    return previous_.get_pool_use_count(pool);
  }
  void begin_allocate_current_thread_to_pool(c10::MempoolId_t pool) override {
    previous_.begin_allocate_current_thread_to_pool(pool);
    ++host_pools_entered_;
  }
  void end_allocate_current_thread_to_pool(c10::MempoolId_t pool) override {
    previous_.end_allocate_current_thread_to_pool(pool);
    // The thread may have entered the pool before we were installed.
    if (host_pools_entered_ > 0) --host_pools_entered_;
  }
#endif

#if IPCRC_HAS_PINNED_HISTORY
  void record_history(bool enabled, c10::CachingDeviceAllocator::CreateContextFn recorder,
                      size_t most_entries, c10::CachingDeviceAllocator::RecordContext when,
                      bool clear) override {
    History::of_pinned_memory().configure(enabled, recorder, most_entries, when, clear, {});
    previous_.record_history(enabled, recorder, most_entries, when, clear);
  }
  bool is_history_enabled() const override { return previous_.is_history_enabled(); }
  std::vector<at::HostSegmentInfo> get_segments() override {
    std::vector<at::HostSegmentInfo> segments = previous_.get_segments();
    if (PinnedHeap* heap = pinned_heap_if_made()) add_segments(segments, *heap);
    return segments;
  }
  std::vector<c10::CachingDeviceAllocator::TraceEntry> get_traces() override {
    std::vector<cca::TraceEntry> trace = previous_.get_traces();
    History::of_pinned_memory().merge_into(trace, History::kHost);
    return trace;
  }
  void record_external_register(void* pointer, size_t size) override {
    previous_.record_external_register(pointer, size);
  }
  void record_external_unregister(void* pointer) override {
    previous_.record_external_unregister(pointer);
  }
#endif

 private:
  static inline thread_local size_t host_pools_entered_ = 0;

  at::HostAllocator& previous_;
};

}  // namespace

void install_pinned() {
  static std::once_flag once;
  std::call_once(once, [] {
    at::setHostAllocator(at::kCUDA, new PinnedAllocator(*at::getHostAllocator(at::kCUDA)));
  });
}

bool is_pinned_installed() {
  return dynamic_cast<PinnedAllocator*>(at::getHostAllocator(at::kCUDA)) != nullptr;
}

PinnedStats pinned_stats() {
  PinnedHeap* heap = pinned_heap_if_made();
  return heap ? heap->stats() : PinnedStats();
}

void empty_pinned_cache() {
  at::getHostAllocator(at::kCUDA)->empty_cache();
}

void set_pinned_idle_limit(size_t bytes) {
  first_idle_limit.store(bytes, std::memory_order_relaxed);
  if (PinnedHeap* heap = pinned_heap_if_made()) heap->set_idle_limit(bytes);
}

}  // namespace ipcrc
