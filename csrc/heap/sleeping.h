// A heap's side of sleep: which extents and blocks of a region are asleep. It moves no memory.
//
// Whoever changes that holds Heap::lock_extents().
#pragma once

#include "heap/heap.h"

namespace ipcrc {

struct FallingAsleep : SleepingPart {
  // Those of the extents that have no shared block, and that a peer may still have in its cache of
  // mappings.
  std::vector<const Extent*> exported;
  // What stays awake because it is classic, or because a library may have registered it.
  size_t registered_bytes = 0;
};

// Which extents may sleep.
struct SleepLimits {
  // None up to this one.
  ExtentId newest_inherited = 0;
  // One with shared blocks only if it is here, with a range that has its part of them all.
  std::map<ExtentId, Range> shared = {};
};

// Counts the region's awake extents as asleep, so that no more blocks are handed out on them. It
// leaves those that are classic or registered.
FallingAsleep start_sleep(Heap& heap, const Region& region, bool keep, const SleepLimits& limits);
SleepingPart sleeping_part(Heap& heap, const Region& region);
// Counts these sleeping extents as awake again. They have backings, with the right contents.
void end_sleep(Heap& heap, const Region& region,
               const std::vector<std::shared_ptr<Extent>>& extents);

// For any address of a heap's, in a free block too.
struct SleepOfBlock {
  const Region* region;
  Sleep sleep;
};
std::optional<SleepOfBlock> sleep_at(Address address);

struct RegionUsage {
  // The blocks in use, and the free ones that graphs use.
  size_t used_bytes = 0;
  // Those of them that are awake, not shared, and can sleep.
  size_t ready_bytes = 0;
};
// The regions that have any extent.
std::map<const Region*, RegionUsage> usage_by_region(Heap& heap);
// The size of the sleeping extents, for the regions that have any. It looks at no block.
std::map<const Region*, size_t> sleeping_bytes_by_region(Heap& heap);

}  // namespace ipcrc
