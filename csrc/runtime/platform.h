// What the runtime needs of the program around it. The torch layer implements this, and so do
// tests.
#pragma once

#include "heap/heap.h"
#include "sleep/hasher.h"

namespace ipcrc {

// The allocator that ours has replaced. It serves the pools that have an allocator of their own.
class StockAllocator {
 public:
  virtual ~StockAllocator() = default;

  // These two are for a request that is routed to such a pool. If there is no memory, the first
  // returns 0, and the second throws that allocator's own error.
  virtual Address try_allocate(size_t bytes, StreamHandle stream) = 0;
  virtual Address allocate(size_t bytes, StreamHandle stream) = 0;
  // A block that is free in `pool` already, or 0.
  virtual Address borrow(int device, PoolId pool, size_t bytes, StreamHandle stream) = 0;

  virtual size_t reserved_bytes(int device) = 0;
  virtual void empty_cache() = 0;
  // Lets it know whether a capture is under way, so that it queues no event inside one.
  virtual void follow_captures(int device, const Captures& captures) = 0;
};

class Platform : public Devices {
 public:
  // Null until it has been needed.
  virtual StockAllocator* stock_allocator() { return nullptr; }
  // The part of a GPU's memory that a new heap may take.
  virtual double memory_fraction() { return 1; }
  // See Captures::reuses_recorded_blocks().
  virtual bool reuses_recorded_blocks() { return false; }
  // Frees whatever the program caches, before a heap grows. It is `urgent` if the heap could not.
  virtual void free_caches(Heap&, [[maybe_unused]] bool urgent) {}

  virtual std::unique_ptr<Hasher> make_hasher(Driver&) { return std::make_unique<Hasher>(); }
  // Blocks that the framework uses for every region's work, and so must not sleep with any.
  virtual std::vector<Address> blocks_of_all_regions() { return {}; }
};

}  // namespace ipcrc
