// How one stream's pools gain and lose extents. Its caller holds the stream's lock.
//
// Before it takes memory from the driver, it moves the stream's wholly free extents to where they
// are needed. That takes no wait: an extent is mapped at its new address at once, and whatever uses
// it there is queued behind what used it before. The old mapping goes once the stream has passed.
//
// Extents never move to another stream, even an idle one. A program may free a block that other
// streams still use, without record_stream, if it makes the block's own stream wait for them before
// that is next used. Only a wait for the whole device would be safe.
#pragma once

#include <span>

#include "driver/marks.h"
#include "heap/journal.h"
#include "heap/pool.h"
#include "heap/statistics.h"
#include "heap/supply.h"

namespace ipcrc {

// What all the streams of a heap have in common.
struct HeapParts {
  Supply& supply;
  Statistics& statistics;
  Marks& marks;
  Journal& journal;
};

class Growth {
 public:
  // Such a program may also allocate first, and queue its wait just after. So an old address is
  // fenced only once the stream has made this many more allocations.
  static constexpr size_t kAllocationsBeforeFence = 64;

  // `ordinary` are the stream's default pools, the only ones whose extents move.
  Growth(HeapParts parts, Stream stream, Tally& tally, std::span<Pool* const> ordinary);

  // Gives `pool` a free block of `size`, or returns false and changes nothing.
  bool grow(Pool& pool, size_t size, bool may_move, const Stack& stack);
  // The same, with a block that lies in one extent.
  bool grow_by_one_extent(Pool& pool, size_t size, const Stack& stack);

  // These take an extent out of its pool, or put it back, and keep the counts and the journal.
  Pool::Departure take_out(const Pool::FreeExtent& free);
  void put_back(Pool::Departure departure);

  // Hands over the old addresses of moved extents, to a caller that will wait for the device.
  void take_vacated(std::vector<Pool::Departure>& departures);

 private:
  struct Plan {
    Block* hole;
    std::vector<Pool::FreeExtent> moves;
    size_t fresh;
  };

  struct Vacated {
    Pool::Departure departure;
    // The stream's count of allocations when it moved.
    size_t moved_at;
    std::optional<Mark> fence;
  };

  struct Load {
    // The pool's count of frees, and its size, when it began.
    size_t frees = 0;
    size_t reserved = 0;
  };

  size_t load_of(const Pool& pool);
  void earn_moves();
  void unmap_vacated();
  std::vector<Pool::FreeExtent> movable() const;
  Plan plan_for(Pool::Site site, std::span<const Pool::FreeExtent> movable) const;
  bool carry_out(Pool& pool, const Plan& plan, size_t size, const Stack& stack);
  void count_arrival(const Pool& pool, Range range, const Stack& stack);
  void count_segments(const Pool& pool, int change);

  const HeapParts parts_;
  const Stream stream_;
  Tally& tally_;
  const std::span<Pool* const> ordinary_;

  // For each of the ordinary pools.
  std::array<Load, 2> loads_;
  size_t moves_left_;
  // The count of allocations that moves have been earned up to.
  size_t earned_at_ = 0;
  // The latest moves, oldest first.
  std::deque<Vacated> vacated_;
};

}  // namespace ipcrc
