// Which blocks of a private pool are live, so that it can be put back that way.
//
// A graph's replay bypasses the heap. So before cudagraph trees record another graph behind one
// that they have replayed, they restore the pool to what it was when that one was recorded.
#pragma once

#include "heap/heap.h"

namespace ipcrc {

class Checkpoint {
 public:
  struct Change {
    // An address may be in both.
    std::vector<Address> freed;
    std::vector<Address> allocated;
  };

  // The pool must have users, now and at each restore.
  Checkpoint(Heap& heap, PoolId pool);

  PoolId pool() const { return pool_; }

  // Frees every live block of the pool, and allocates the checkpoint's again where they were.
  Change restore(Heap& heap) const;

  // In no particular order.
  static std::vector<Address> live_now(Heap& heap, PoolId pool);

 private:
  struct Entry {
    Range range;
    size_t requested;
  };

  static std::vector<Entry> entries_of(Heap& heap, PoolId pool);
  void require_entries_awake(Heap& heap) const;

  const PoolId pool_;
  const std::vector<Entry> entries_;
};

}  // namespace ipcrc
