#include "torch/allocator/pinned.h"

#include <ATen/core/CachingHostAllocator.h>
#include <c10/cuda/CUDAStream.h>

#include "pinned/pinned_heap.h"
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

class PinnedAllocator final : public at::HostAllocator {
 public:
  // `previous` still looks after what it has handed out.
  explicit PinnedAllocator(at::HostAllocator& previous) : previous_(previous) {}

  c10::DataPtr allocate(size_t size) override {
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
  void begin_allocate_to_pool(c10::MempoolId_t, std::function<bool(c10::Stream)>) override {}
  void end_allocate_to_pool(c10::MempoolId_t) override {}
  void release_pool(c10::MempoolId_t) override {}

#if IPCRC_HAS_PINNED_HISTORY
  void record_history(bool enabled, c10::CachingDeviceAllocator::CreateContextFn recorder,
                      size_t most_entries, c10::CachingDeviceAllocator::RecordContext when,
                      bool clear) override {
    if (enabled) {
      TORCH_WARN_ONCE(
          "torch_ipcrc's pinned memory has no history, so snapshots lack it. Set "
          "TORCH_IPCRC_PINNED=0 to record PyTorch's own pinned allocator.");
    }
    previous_.record_history(enabled, recorder, most_entries, when, clear);
  }
  bool is_history_enabled() const override { return previous_.is_history_enabled(); }
  std::vector<at::HostSegmentInfo> get_segments() override { return previous_.get_segments(); }
  std::vector<c10::CachingDeviceAllocator::TraceEntry> get_traces() override {
    return previous_.get_traces();
  }
  void record_external_register(void* pointer, size_t size) override {
    previous_.record_external_register(pointer, size);
  }
  void record_external_unregister(void* pointer) override {
    previous_.record_external_unregister(pointer);
  }
#endif

 private:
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
