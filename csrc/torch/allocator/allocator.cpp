#include "torch/allocator/allocator.h"

#include <c10/core/AllocatorConfig.h>
#include <c10/util/env.h>
#include <torch/csrc/cuda/CUDAPluggableAllocator.h>

#include "heap/checkpoint.h"
#include "os/report.h"
#include "runtime/graphs.h"
#include "torch/allocator/blocks.h"
#include "torch/allocator/history.h"
#include "torch/allocator/malloc_hook.h"
#include "torch/allocator/pinned.h"
#include "torch/allocator/reports.h"
#include "torch/allocator/stock_memory.h"
#include "torch/allocator/stock_relay.h"
#include "torch/allocator/uncached.h"
#include "torch/allocator/workspaces.h"
#include "torch/compat/cuda_blas_lookup.h"
#include "torch/compat/cuda_blas_tables.h"
#include "torch/compat/cuda_interfaces.h"
#include "torch/compat/cuda_process_group.h"
#include "torch/compat/cuda_settings.h"
#include "torch/compat/cuda_stream_calls.h"
#include "torch/compat/versions.h"
#include "torch/devices.h"

namespace ipcrc {
namespace {

using c10::DeviceIndex;

Companions configured_companions;

struct PoolState : cca::AllocatorState {
  PoolState(Heap& heap, PoolId pool) : checkpoint(heap, pool) {}
  const Checkpoint checkpoint;
};

void free_uncached(void* pointer) noexcept {
  free_if_uncached(pointer);
}

// Whether the device's current stream is.
[[maybe_unused]] bool is_capturing(DeviceIndex device) {
  return driver_at(device).streams()->is_capturing(
      c10::cuda::getCurrentCUDAStream(device).stream());
}

// The stock allocator, if the pool has an allocator of its own.
cca::CUDAAllocator* stock_for(DeviceIndex device, PoolId pool) {
  Heap* heap = runtime().find_heap(device);
  const bool is_stock = heap && heap->private_pools().traits(pool).stock;
  return is_stock ? &StockMemory::get().stock() : nullptr;
}

cca::CUDAAllocator* stock_if_started() {
  return StockMemory::get().stock_if_started();
}

// The heap, for a caller that is about to account for every live block of `pool`.
Heap& heap_without_workspaces(DeviceIndex device, PoolId pool) {
  Heap& heap = cuda_heap(device);
  free_workspaces_into_pool(runtime(), heap, pool);
  return heap;
}

// Leaves PyTorch's tensors to the allocator that we replaced, for the hook to see.
void stand_aside(const std::string& hook, int devices) {
  report(hook +
         " takes over cudaMalloc, so PyTorch's own allocator stays in charge, and sends this "
         "process's tensors. Remove it from LD_PRELOAD to use ours.");
  cca::CUDAAllocator& stock = StockMemory::get().replaced();
  stock.init(devices);
  put_in_charge(stock);
  relay_unless_installed();
}

class CudaAllocator final : public torch::cuda::CUDAPluggableAllocator::CUDAPluggableAllocator {
 public:
  CudaAllocator()
      : CUDAPluggableAllocator(nullptr, nullptr),
        caching_(c10::utils::check_env("PYTORCH_NO_CUDA_MEMORY_CACHING") != true) {
    // The settings are parsed at first use, and `backend:` must then name the allocator in charge.
    cca::CUDAAllocatorConfig::instance();
    StockMemory::get();
    // A stream can be made before CUDA has started the allocator.
    watch_stream_calls(configured_companions.polls_streams);
    follow_expandable_segments([](bool value) { CurrentRegion::set_default_classic(!value); });
    Pool::set_split_limit_source([] {
      using Settings = c10::CachingAllocator::AcceleratorAllocatorConfig;
      return Pool::SplitLimit{Settings::max_split_size(), Settings::max_non_split_rounding_size()};
    });
  }

  std::string name() override { return "ipcrc"; }

  // change_current_allocator() only stores a pointer, so the installing is finished here.
  void init(int devices) override {
    install_companions();
    read_expandable_segments_again();
    if (const std::optional<std::string>& hook = cuda_malloc_hook())
      return stand_aside(*hook, devices);
    // torch.accelerator finds the allocator here. The stock one's priority differs by version.
    for (int priority = 0; priority <= UINT8_MAX && c10::GetAllocator(c10::kCUDA) != this;
         ++priority) {
      c10::SetAllocator(c10::kCUDA, this, priority);
    }
    configured_companions.workspaces = configured_companions.workspaces &&
                                       pytorch_caches_workspaces() && watch_workspace_lookups();
    initialized_ = true;
  }

  // Blocks

  c10::DataPtr allocate(size_t size) override {
    const DeviceIndex device = allocating_device();
    if (!isEnabled()) {
      void* data = allocate_uncached(size);
      return {data, data, &free_uncached, {c10::kCUDA, device}};
    }
    if (configured_companions.workspaces && BlasLookup::is_at(__builtin_return_address(0)) &&
        size > 0) {
      return take_workspace(device, size);
    }
    return cuda_data(allocate_cuda(device, size, current_stream_handle(device)), device);
  }

  void* raw_alloc(size_t size) override {
    return raw_alloc_with_stream(size, c10::cuda::getCurrentCUDAStream());
  }
  void* raw_alloc_with_stream(size_t size, cudaStream_t stream) override {
    return isEnabled() ? allocate_cuda(allocating_device(), size, stream) : allocate_uncached(size);
  }
  void raw_delete(void* pointer) override {
    TORCH_CHECK(!is_in_host_heap(pointer), "invalid device pointer: ", pointer,
                " is in host memory. Drop its tensor to free it.");
    free_cuda_or_throw(pointer);
  }
  c10::DeleterFnPtr raw_deleter() const override {
    return isEnabled() ? &free_cuda : &free_uncached;
  }

#if IPCRC_HAS_ALLOCATE_WITH_ADDRESS
  c10::DataPtr allocateWithAddress(size_t size, void* address) override {
    const auto stream = c10::cuda::getCurrentCUDAStream();
    const DeviceIndex device = stream.device_index();
    const PoolId pool = cuda_heap(device).private_pools().route(stream).id;
    if (auto* stock = stock_for(device, pool)) {
      return cuda_data(stock->allocateWithAddress(size, address).release_context(), device);
    }
    if (stock_if_started() && Heap::of(address_of(address)) == nullptr) {
      return cuda_data(StockMemory::get().allocate_at(device, pool, address, size), device);
    }
    return cuda_data(allocate_cuda_at(device, address, size, stream), device);
  }
#endif

#if IPCRC_HAS_SEGMENT_RESTORE
  // An arena can't be put at a given address, so the stock allocator has such segments.
  void restoreExpandableSegment(DeviceIndex device, cudaStream_t stream, c10::MempoolId_t pool,
                                bool is_small, size_t address, size_t reserved, size_t granularity,
                                cca::Expandable_Segments_Handle_Type handle_type,
                                const std::vector<std::pair<size_t, size_t>>& mapped) override {
    cca::CUDAAllocator& stock = StockMemory::get().stock();
    const bool exists = cuda_heap(device).private_pools().users(pool) > 0;
    if (exists && !stock_for(device, pool)) StockMemory::get().add_twin_pool(device, pool);
    stock.restoreExpandableSegment(device, stream, pool, is_small, address, reserved, granularity,
                                   handle_type, mapped);
  }
#endif

#if IPCRC_HAS_ALLOCATION_STREAM
  // With no answer a lazy clone is made at once, which is always right. So there is none for a
  // block that a graph or a peer may write to, or during a capture, which may have allocated it.
  std::optional<c10::AllocationStreamInfo> allocation_stream_info(
      const void* pointer) const override {
    const std::optional<BlockView> block = cuda_block_around(pointer);
    if (!block || block->pool != kDefaultPool || block->slot != kNoSlot) return std::nullopt;
    const DeviceIndex device = device_of(Heap::of(block->range.start)->driver()).index();
    if (is_capturing(device)) return std::nullopt;
    const auto stream = static_cast<cudaStream_t>(block->stream);
    return c10::AllocationStreamInfo{c10::cuda::getStreamFromExternal(stream, device), 0, false};
  }
#endif

  void enable(bool caching) override { caching_.store(caching, std::memory_order_relaxed); }
  bool isEnabled() const override { return caching_.load(std::memory_order_relaxed); }

  void recordStream(const c10::DataPtr& data, c10::cuda::CUDAStream stream) override {
    if (data.get() == nullptr || record_stream_if_ours(data, stream)) return;
    if (data.get_deleter() == &free_cuda && Heap::of(address_of(data.get())) == nullptr) {
      StockMemory::get().record_stream(data, stream);
    }
  }

  void* getBaseAllocation(void* pointer, size_t* size) override {
    const std::optional<Range> segment =
        is_in_host_heap(pointer) ? std::nullopt : segment_around(address_of(pointer));
    if (!segment) return StockMemory::get().stock().getBaseAllocation(pointer, size);
    if (size != nullptr) *size = segment->size;
    return pointer_at(segment->start);
  }

  // The cache and its limit

  void emptyCache(c10::MempoolId_t pool) override {
    empty_cache(pool);
    if (auto* stock = stock_if_started()) stock->emptyCache(pool);
  }

  double getMemoryFraction(DeviceIndex device) override {
    return cuda_heap(device).supply().fraction();
  }
  void setMemoryFraction(double fraction, DeviceIndex device) override {
    TORCH_CHECK(fraction >= 0 && fraction <= 1, "invalid fraction: ", fraction,
                ". Give one from 0 to 1.");
    cuda_heap(device).supply().set_fraction(fraction);
    if (auto* stock = stock_if_started()) stock->setMemoryFraction(fraction, device);
  }

  void cacheInfo(DeviceIndex device, size_t* largest) override {
    Heap& heap = cuda_heap(device);
    if (*largest == 0) *largest = heap.driver().capacity().free;
    *largest = std::max(
        *largest, heap.largest_free(c10::cuda::getCurrentCUDAStream(device), CurrentRegion::get()));
  }

  // Private pools

  void createOrIncrefPool(DeviceIndex device, c10::MempoolId_t pool,
                          std::shared_ptr<CUDAAllocator> source) override {
    const bool is_stock = source != nullptr && source.get() != this;
    if (is_stock || stock_for(device, pool)) {
      cca::CUDAAllocator& stock = StockMemory::get().stock();
      stock.setMemoryFraction(getMemoryFraction(device), device);
      stock.createOrIncrefPool(device, pool, std::move(source));
    }
    cuda_heap(device).private_pools().retain(pool, {.fixed = true, .stock = is_stock});
  }

  void beginAllocateToPool(DeviceIndex device, c10::MempoolId_t pool,
                           std::function<bool(cudaStream_t)> filter) override {
    if (auto* stock = stock_for(device, pool)) stock->beginAllocateToPool(device, pool, filter);
    begin_route(device, pool, std::move(filter));
  }

  void endAllocateToPool(DeviceIndex device, c10::MempoolId_t pool) override {
    TORCH_CHECK(end_route(device, pool),
                "allocations are not going to this pool. Begin before ending.");
    if (auto* stock = stock_for(device, pool)) stock->endAllocateToPool(device, pool);
  }

  void releasePool(DeviceIndex device, c10::MempoolId_t pool) override {
    if (auto* stock = stock_for(device, pool)) stock->releasePool(device, pool);
    release_pool(device, pool);
    if (stock_if_started() && getPoolUseCount(device, pool) == 0) {
      StockMemory::get().release_twin_pool(device, pool);
    }
  }

#if IPCRC_HAS_CAPTURE_NOTICES
  // The record of captures learns both from the capture's route and from its stream.
  void markCaptureBegin(DeviceIndex) override {}
  void markCaptureEnd(DeviceIndex) override {}
#endif
#if IPCRC_HAS_CAPTURE_QUERY
  // As with the stock allocator, eager code pays for no driver call.
  bool isCaptureContext(DeviceIndex device) override {
    return cuda_heap(device).captures().under_way() && is_capturing(device);
  }
#endif

  int getPoolUseCount(DeviceIndex device, c10::MempoolId_t pool) override {
    return cuda_heap(device).private_pools().users(pool);
  }

  void setUseOnOOM(DeviceIndex device, c10::MempoolId_t pool, bool lends) override {
    if (Heap* heap = runtime().find_heap(device)) {
      heap->private_pools().change_traits(pool,
                                          [lends](PoolTraits& traits) { traits.lends = lends; });
    }
  }

  void setNoSplit(DeviceIndex device, c10::MempoolId_t pool) override {
    if (auto* stock = stock_for(device, pool)) stock->setNoSplit(device, pool);
    cuda_heap(device).private_pools().change_traits(
        pool, [](PoolTraits& traits) { traits.no_split = true; });
  }

  bool checkPoolLiveAllocations(DeviceIndex device, c10::MempoolId_t pool,
                                const std::unordered_set<void*>& expected) override {
    Heap& heap = heap_without_workspaces(device, pool);
    if (auto* stock = stock_for(device, pool)) {
      return stock->checkPoolLiveAllocations(device, pool, expected);
    }
    const std::vector<Address> live = Checkpoint::live_now(heap, pool);
    return live.size() == expected.size() && std::ranges::all_of(live, [&](Address block) {
             return expected.contains(pointer_at(block));
           });
  }

  std::shared_ptr<cca::AllocatorState> getCheckpointState(DeviceIndex device,
                                                          c10::MempoolId_t pool) override {
    Heap& heap = heap_without_workspaces(device, pool);
    if (auto* stock = stock_for(device, pool)) return stock->getCheckpointState(device, pool);
    return std::make_shared<PoolState>(heap, pool);
  }

  cca::CheckpointDelta setCheckpointPoolState(DeviceIndex device,
                                              std::shared_ptr<cca::AllocatorState> state) override {
    const auto* ours = dynamic_cast<const PoolState*>(state.get());
    if (ours == nullptr) {
      auto delta = StockMemory::get().stock().setCheckpointPoolState(device, std::move(state));
      for (c10::DataPtr& data : delta.dataptrs_allocd) {
        data = cuda_data(data.release_context(), device);
      }
      return delta;
    }
    const Checkpoint::Change change =
        ours->checkpoint.restore(heap_without_workspaces(device, ours->checkpoint.pool()));
    cca::CheckpointDelta delta;
    for (const Address block : change.freed) delta.ptrs_freed.push_back(pointer_at(block));
    for (const Address block : change.allocated) {
      delta.dataptrs_allocd.push_back(cuda_data(pointer_at(block), device));
    }
    return delta;
  }

  // Statistics and history

  cca::DeviceStats getDeviceStats(DeviceIndex device) override { return device_stats(device); }
  cca::SnapshotInfo snapshot(c10::MempoolId_t pool, bool with_traces) override {
    return snapshot_of(pool, with_traces, is_nccl_process_group(__builtin_return_address(0)));
  }
  std::vector<cca::StreamSegmentSize> getExpandableSegmentSizes(DeviceIndex device) override {
    return stream_sizes(device);
  }

  void resetAccumulatedStats(DeviceIndex device) override {
    if (Heap* heap = runtime().find_heap(driver_at(device).index())) {
      heap->statistics().reset_accumulated();
    }
    if (auto* stock = stock_if_started()) stock->resetAccumulatedStats(device);
  }

  void resetPeakStats(DeviceIndex device) override {
    if (Heap* heap = runtime().find_heap(driver_at(device).index()))
      heap->statistics().reset_peaks();
    if (auto* stock = stock_if_started()) stock->resetPeakStats(device);
  }

  void recordHistory(bool enabled, cca::CreateContextFn recorder, size_t most_entries,
                     cca::RecordContext when, bool clear,
                     const std::vector<std::string>& skipped) override {
    History::get().configure(enabled, recorder, most_entries, when, clear, skipped);
    StockMemory::get().record_history([=](CUDAAllocator& stock) {
      stock.recordHistory(enabled, recorder, most_entries, when, clear, skipped);
    });
  }

  bool isHistoryEnabled() override { return History::get().enabled(); }
  void recordAnnotation(const std::vector<std::pair<std::string, std::string>>& fields) override {
    History::get().annotate(c10::cuda::current_device(), fields);
  }
  void pushCompileContext(std::string& context) override {
    History::compile_contexts().push_back(context);
  }
  void popCompileContext() override {
    if (!History::compile_contexts().empty()) History::compile_contexts().pop_back();
  }
  void setUserMetadata(const std::string& text) override { History::user_metadata() = text; }
  std::string getUserMetadata() override { return History::user_metadata(); }

  void attachAllocatorTraceTracker(cca::AllocatorTraceTracker tracker) override {
    if (is_nccl_process_group(__builtin_return_address(0))) {
      History::get().add_segment_tracker(tracker);
    } else {
      History::get().add_tracker(tracker);
    }
    StockMemory::get().add_tracker(std::move(tracker));
  }
  void attachOutOfMemoryObserver(cca::OutOfMemoryObserver observer) override {
    add_out_of_memory_observer(std::move(observer));
  }
#if IPCRC_HAS_OOM_REJECTION
  void attachOomRejectionObserver(cca::OomRejectionObserver observer) override {
    add_out_of_memory_observer(std::move(observer), /*if_over_limit=*/true);
  }
#endif
#if IPCRC_HAS_CONTEXT_FOR_POINTER
  std::shared_ptr<c10::GatheredContext> getContextForPointer(const void* pointer) override {
    if (const auto block = cuda_block_around(pointer)) return context_of(block->stack);
    return stock_if_started() ? stock_if_started()->getContextForPointer(pointer) : nullptr;
  }
#endif
#if IPCRC_HAS_MEMORY_ANNOTATIONS
  bool supportsUserMetadata() override { return true; }
  void annotateMemory(const void* pointer, const std::string& text) override {
    const std::optional<BlockView> block = cuda_block_around(pointer);
    if (!block) return StockMemory::get().stock().annotateMemory(pointer, text);
    History& history = History::get();
    history.add(cca::TraceEntry::ANNOTATE,
                device_of(Heap::of(block->range.start)->driver()).index(),
                {block->range.start, block->requested}, block->stream, block->pool,
                history.capture_stack(Tracer::Occasion::kAllocate), text);
  }
#endif

  // Stock sharing, which our own memory never reaches through PyTorch's Python

  cca::ShareableHandle shareIpcHandle(void* pointer) override {
    TORCH_CHECK(Heap::of(address_of(pointer)) == nullptr,
                "torch_ipcrc's memory has no stock IPC handle. Send the tensor with "
                "torch.multiprocessing, UntypedStorage._share_cuda_() or torch_ipcrc.share().");
    TORCH_CHECK(stock_if_started(),
                "this CUDA memory is not from PyTorch's allocator, so it can't be shared. Send a "
                "clone() of it, made with caching switched on.");
    return stock_if_started()->shareIpcHandle(pointer);
  }
  std::shared_ptr<void> getIpcDevPtr(std::string handle) override {
    return StockMemory::get().stock().getIpcDevPtr(std::move(handle));
  }

  // Several devices

  void enablePeerAccess(DeviceIndex device, DeviceIndex home) override {
    CUDAPluggableAllocator::enablePeerAccess(device, home);
    driver_at(home).add_peer(driver_at(device));
  }

  cudaError_t memcpyAsync(void* to, int to_device, const void* from, int from_device, size_t size,
                          cudaStream_t stream, bool peer_access) override {
    return copy_mapped(to, to_device, from, from_device, size, stream, peer_access);
  }

 private:
  // Relaxed: it orders nothing.
  std::atomic<bool> caching_;
};

}  // namespace

void configure_cuda(Companions companions) {
  configured_companions = companions;
}

void install_companions() {
  if (configured_companions.pinned && pinned_virtuals_check.passes()) install_pinned();
}

const std::shared_ptr<cca::CUDAAllocator>& cuda_allocator() {
  static const auto* const allocator = new std::shared_ptr<cca::CUDAAllocator>(new CudaAllocator);
  return *allocator;
}

bool is_installed() {
  return cca::get() == cuda_allocator().get() && !cuda_malloc_hook();
}

bool can_install() {
  return !cca::get()->initialized();
}

void relay_unless_installed() {
  // No allocator can be swapped in once CUDA is initialised, so once is enough.
  static std::once_flag once;
  std::call_once(once, [] {
    if (!is_installed()) install_relay();
  });
}

}  // namespace ipcrc
