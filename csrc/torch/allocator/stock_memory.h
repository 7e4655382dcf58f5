// Memory that is not ours: that of a MemPool with an allocator of its own, and that of a stock
// sender. The allocator that we replaced looks after it, and is started only then. Thread-safe.
#pragma once

#include <set>

#include "heap/heap.h"
#include "os/mutex.h"
#include "torch/compat/cuda_stock.h"

namespace ipcrc {

class StockMemory {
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

  // For a request that is routed to such a pool.
  void* allocate(Heap& heap, size_t size, cudaStream_t stream);
  // A free block of such a pool that has use_on_oom, or null.
  void* borrow(Heap& heap, size_t size, cudaStream_t stream);
  void record_stream(const c10::DataPtr& data, c10::cuda::CUDAStream stream);

  // Before a heap grows: counts this memory against its limit, and frees what it can if `urgent`.
  void make_room(Heap& heap, bool urgent);
  // Tells the stock allocator of captures, so that it queues no event inside one.
  void follow_captures(Heap& heap);

 private:
  StockMemory() : stock_(*cca::get()) {}

  cca::CUDAAllocator& stock_;
  std::atomic<bool> started_ = false;

  Mutex<LockRank::kStockMemory> mutex_;
  std::function<void(cca::CUDAAllocator&)> history_setting_;
  std::vector<cca::AllocatorTraceTracker> trackers_;
  std::set<c10::DeviceIndex> capturing_;
};

}  // namespace ipcrc
