// How one stream's pools gain and lose extents. Its caller holds the stream's lock.
//
// Before it takes memory from the driver, it moves the stream's wholly free extents to where they
// are needed. That takes no wait: an extent is mapped at its new address at once, and whatever uses
// it there is queued behind what used it before.
//
// A program may free a block that other streams still use, without record_stream, if it makes the
// block's own stream wait for them before that is next used. So an extent stays mapped at every
// address that it has had, until the heap is emptied, which waits for the device.
#pragma once

#include <span>

#include "driver/stream_fences.h"
#include "heap/journal.h"
#include "heap/pool.h"
#include "heap/statistics.h"
#include "heap/stream_lock.h"
#include "heap/supply.h"

namespace ipcrc {

// What all the streams of a heap have in common.
struct HeapParts {
  Supply& supply;
  Statistics& statistics;
  Captures& captures;
  StreamFences& fences;
  Journal& journal;
  // Null if nothing passes between this heap's streams.
  StreamProgress* progress;
};

class Growth {
 public:
  // `ordinary` are the stream's default pools, the only ones whose extents move.
  Growth(HeapParts parts, Stream stream, Tally& tally, std::span<Pool* const> ordinary);

  // Gives `pool`, which is not fixed, a free block of `size`. Otherwise it returns false and
  // changes nothing.
  bool grow(Pool& pool, size_t size, bool may_move, const Stack& stack);
  // The same for any pool, with a block that lies in one extent. It releases `lock` while that is
  // made, since pinning one can take a second.
  bool grow_by_one_extent(Pool& pool, size_t size, const Stack& stack, StreamMutex& lock);

  // These take an extent out of its pool, or put it back, and keep the counts and the journal.
  Pool::Departure take_out(const Pool::FreeExtent& free, const Stack& stack);
  void put_back(Pool::Departure departure);

  // Adds what the same pool of another stream has given up: an extent, or else a hole.
  void take_over(Pool& pool, Range range, std::shared_ptr<Extent> extent, const Stack& stack);

  // Counts the memory of an extent that stays in its pool, and gains or loses its backing.
  void count_backing(const Pool& pool, Range range, bool gained, const Stack& stack);

  // Hands over the old addresses of moved extents, to a caller that will wait for the device.
  void take_vacated(std::vector<Pool::Departure>& departures);

 private:
  struct Plan {
    Block* hole;
    std::vector<Pool::FreeExtent> moves;
    size_t fresh;
  };

  struct Load {
    // The pool's count of frees, and its size, when it began.
    size_t frees = 0;
    size_t reserved = 0;
  };

  size_t load_of(const Pool& pool);
  void earn_moves();
  std::vector<Pool::FreeExtent> movable() const;
  Plan plan_for(Pool::Site site, std::span<const Pool::FreeExtent> movable) const;
  bool carry_out(Pool& pool, const Plan& plan, size_t size, const Stack& stack);
  bool grow_classic(Pool& pool, size_t size, const Stack& stack);
  void note_mapped(const Pool& pool, Range range, const Stack& stack);
  void count_arrival(const Pool& pool, Range range, const Stack& stack);
  void count_segments(const Pool& pool, int change);

  const HeapParts parts_;
  const Stream stream_;
  Tally& tally_;
  const std::span<Pool* const> ordinary_;

  // For each of the ordinary pools.
  std::array<Load, 3> loads_;
  size_t moves_left_;
  // The count of allocations that moves have been earned up to.
  size_t earned_at_ = 0;
  // The old addresses of moved extents.
  std::vector<Pool::Departure> vacated_;
};

}  // namespace ipcrc
