// How one stream's pools gain and lose extents. Its caller holds the stream's lock.
//
// Before it takes memory from the driver, it moves the stream's wholly free extents to where they
// are needed. That takes no wait: an extent is mapped at its new address at once, and whatever uses
// it there is queued behind what used it before. The old mapping goes once the stream has passed.
#pragma once

#include <span>

#include "driver/waitlist.h"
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
  struct Allowance {
    // Lowered by each move. It is 0 for a private pool, and if a capture may be under way.
    size_t moves = 0;
    bool may_create = true;
    // Set if more memory was needed, and could not be created.
    size_t missing = 0;
  };

  // `ordinary` are the stream's default pools, the only ones whose extents move.
  Growth(HeapParts parts, Stream stream, Tally& tally, std::span<Pool* const> ordinary)
      : parts_(parts), stream_(stream), tally_(tally), ordinary_(ordinary), vacated_(parts.marks) {}

  // Gives `pool` a free block of `size`, or returns false and changes nothing.
  bool grow(Pool& pool, size_t size, Allowance& allowance, const Stack& stack);

  // Releases free extents that no peer has, until `allowance.missing` is made up. For a stream
  // that is idle, so that nothing has to be waited for.
  void give_up_idle(Allowance& allowance);

  // Unmaps the old addresses of moved extents, where the stream is done with them.
  void unmap_vacated();
  bool has_vacated() const { return vacated_.needs_polling(); }

  // These take an extent out of its pool, or put it back, and keep the counts and the journal.
  Pool::Departure take_out(const Pool::FreeExtent& free);
  void put_back(Pool::Departure departure);

 private:
  struct Plan {
    Block* hole;
    std::vector<Pool::FreeExtent> moves;
    size_t fresh;
  };

  std::vector<Pool::FreeExtent> movable() const;
  static Plan plan_for(Pool::Site site, std::vector<Pool::FreeExtent> movable, size_t most_moves);
  bool carry_out(Pool& pool, const Plan& plan, const Stack& stack);
  bool grow_fixed(Pool& pool, size_t size, const Stack& stack);
  void count_arrival(const Pool& pool, Range range, const Stack& stack);

  const HeapParts parts_;
  const Stream stream_;
  Tally& tally_;
  const std::span<Pool* const> ordinary_;
  Waitlist<Pool::Departure> vacated_;
};

}  // namespace ipcrc
