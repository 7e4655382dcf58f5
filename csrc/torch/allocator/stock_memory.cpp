#include "torch/allocator/stock_memory.h"

#include <c10/util/ScopeExit.h>

#include <thread>

#include "torch/compat/versions.h"

namespace ipcrc {
namespace {

// Stands for all of our captures in the stock allocator. PyTorch counts its own ids up from 1.
constexpr PoolId kCaptureStandIn{0, ~0ull};

bool has_free_block(const cca::SegmentInfo& segment, size_t size) {
  return segment.is_large == (size_class_of(size) == SizeClass::kLarge) &&
         std::ranges::any_of(segment.blocks, [size](const auto& block) {
           return !block.active && block.size >= size;
         });
}

// Until the result is destroyed, the calling thread's allocations from `stock` go to `pool`.
auto route_this_thread(cca::CUDAAllocator& stock, c10::DeviceIndex device, PoolId pool) {
  stock.beginAllocateToPool(device, pool, [self = std::this_thread::get_id()](cudaStream_t) {
    return std::this_thread::get_id() == self;
  });
  return c10::make_scope_exit([&stock, device, pool] {
    stock.endAllocateToPool(device, pool);
    stock.releasePool(device, pool);
  });
}

}  // namespace

StockMemory& StockMemory::get() {
  static StockMemory* const foreign = new StockMemory;
  return *foreign;
}

cca::CUDAAllocator& StockMemory::stock() {
  if (stock_if_started()) return stock_;
  std::lock_guard lock(mutex_);
  if (stock_if_started()) return stock_;
  TORCH_CHECK(stock_.name() == "native",
              "a MemPool with its own allocator, or a tensor from a process without torch_ipcrc, "
              "needs PyTorch's native allocator behind ours. Remove `backend:` from "
              "PYTORCH_CUDA_ALLOC_CONF and PYTORCH_ALLOC_CONF.");
  stock_.init(c10::cuda::device_count());
  if (history_setting_) history_setting_(stock_);
  for (auto& tracker : std::exchange(trackers_, {})) {
    stock_.attachAllocatorTraceTracker(std::move(tracker));
  }
  started_.store(true, std::memory_order_release);
  return stock_;
}

void StockMemory::record_history(std::function<void(cca::CUDAAllocator&)> setting) {
  std::lock_guard lock(mutex_);
  history_setting_ = std::move(setting);
  if (stock_if_started()) history_setting_(stock_);
}

void StockMemory::add_tracker(cca::AllocatorTraceTracker tracker) {
  std::lock_guard lock(mutex_);
  if (stock_if_started()) return stock_.attachAllocatorTraceTracker(std::move(tracker));
  trackers_.push_back(std::move(tracker));
}

Address StockMemory::try_allocate(size_t bytes, StreamHandle stream) try {
  return allocate(bytes, stream);
} catch (const c10::OutOfMemoryError&) {
  return 0;
}

Address StockMemory::allocate(size_t bytes, StreamHandle stream) {
  return address_of(stock_.raw_alloc_with_stream(bytes, static_cast<cudaStream_t>(stream)));
}

Address StockMemory::borrow(int device, PoolId pool, size_t bytes, StreamHandle stream) {
  const auto fits = [&](const cca::SegmentInfo& segment) {
    return segment.stream == stream && has_free_block(segment, round_up(bytes, kBlockAlignment));
  };
  if (std::ranges::none_of(stock_.snapshot(pool, false).segments, fits)) return 0;
  const auto route = route_this_thread(stock_, device, pool);
  return allocate(bytes, stream);
}

void StockMemory::add_twin_pool(c10::DeviceIndex device, PoolId pool) {
  std::lock_guard lock(mutex_);
  if (twin_pools_.emplace(device, pool).second) stock_.createOrIncrefPool(device, pool, nullptr);
}

void StockMemory::release_twin_pool(c10::DeviceIndex device, PoolId pool) {
  std::lock_guard lock(mutex_);
  if (twin_pools_.erase({device, pool}) > 0) stock_.releasePool(device, pool);
}

#if IPCRC_HAS_ALLOCATE_WITH_ADDRESS
void* StockMemory::allocate_at(c10::DeviceIndex device, PoolId pool, void* address, size_t size) {
  if (pool == kDefaultPool) return stock_.allocateWithAddress(size, address).release_context();
  add_twin_pool(device, pool);
  const auto route = route_this_thread(stock_, device, pool);
  return stock_.allocateWithAddress(size, address).release_context();
}
#endif

void StockMemory::record_stream(const c10::DataPtr& data, c10::cuda::CUDAStream stream) {
  if (!stock_if_started()) return;
  // It ignores whatever does not have its own deleter.
  c10::DataPtr as_its_own(data.get(), data.get(), stock_.raw_deleter(), data.device());
  const auto disown = c10::make_scope_exit([&] { as_its_own.release_context(); });
  stock_.recordStream(as_its_own, stream);
}

size_t StockMemory::reserved_bytes(int device) {
  return stock_.getDeviceStats(device).reserved_bytes[0].current;
}

void StockMemory::follow_captures(int device, const Captures& captures) {
  std::lock_guard lock(mutex_);
  const bool capturing = captures.under_way();
  if (capturing && capturing_.insert(device).second) {
    // It is never released: the stock allocator refuses to use a pool again that has had no users.
    stock_.beginAllocateToPool(device, kCaptureStandIn, [](cudaStream_t) { return false; });
#if IPCRC_HAS_CAPTURE_NOTICES
    stock_.markCaptureBegin(device);
#endif
  } else if (!capturing && capturing_.erase(device) > 0) {
#if IPCRC_HAS_CAPTURE_NOTICES
    stock_.markCaptureEnd(device);
#endif
    stock_.endAllocateToPool(device, kCaptureStandIn);
  }
}

}  // namespace ipcrc
