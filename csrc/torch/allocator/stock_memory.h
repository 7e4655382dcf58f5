// Memory that is not ours: that of a MemPool with an allocator of its own, and that of a stock
// sender. The allocator that we replaced looks after it, and is started only then. Thread-safe.
#pragma once

#include <set>

#include "os/mutex.h"
#include "runtime/platform.h"
#include "torch/compat/cuda_stock.h"

namespace ipcrc {

class StockMemory final : public StockAllocator {
 public:
  // The first call must come before we replace the stock allocator.
  static StockMemory& get();

  // As it is, whether started or not.
  cca::CUDAAllocator& replaced() const { return stock_; }
  cca::CUDAAllocator& stock();
  // Acquire: pairs with the release in stock().
  cca::CUDAAllocator* stock_if_started() const {
    return started_.load(std::memory_order_acquire) ? &stock_ : nullptr;
  }
  // Has `setting` applied to the stock allocator now or when it starts, in place of the last one.
  void record_history(std::function<void(cca::CUDAAllocator&)> setting);
  void add_tracker(cca::AllocatorTraceTracker tracker);

  // Gives the stock allocator a pool with the id of one of ours, for segments that it restores.
  void add_twin_pool(c10::DeviceIndex device, PoolId pool);
  // Does nothing if the pool has no twin.
  void release_twin_pool(c10::DeviceIndex device, PoolId pool);
  // A block in such a segment, on the current stream. Throws unless it is free memory of `pool`.
  void* allocate_at(c10::DeviceIndex device, PoolId pool, void* address, size_t size);
  void record_stream(const c10::DataPtr& data, c10::cuda::CUDAStream stream);

  // These need it to have started.
  Address try_allocate(size_t bytes, StreamHandle stream) override;
  Address allocate(size_t bytes, StreamHandle stream) override;
  Address borrow(int device, PoolId pool, size_t bytes, StreamHandle stream) override;
  size_t reserved_bytes(int device) override;
  void empty_cache() override { stock_.emptyCache(); }
  void follow_captures(int device, const Captures& captures) override;

 private:
  StockMemory() : stock_(*cca::get()) {}

  cca::CUDAAllocator& stock_;
  std::atomic<bool> started_ = false;

  Mutex<LockRank::kStockMemory> mutex_;
  std::function<void(cca::CUDAAllocator&)> history_setting_;
  std::vector<cca::AllocatorTraceTracker> trackers_;
  std::set<c10::DeviceIndex> capturing_;
  std::set<std::pair<c10::DeviceIndex, PoolId>> twin_pools_;
};

}  // namespace ipcrc
