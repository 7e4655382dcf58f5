// A region is the pools, on every stream and in every graph, that sleep together.
#pragma once

#include <atomic>
#include <vector>

#include "memory/extent.h"

namespace ipcrc {

// It is known by its address, and lives as long as the process.
struct Region {
  const char* tag;
  // Its own memory is classic, where the device has that kind, and never sleeps.
  bool classic = false;
  // Its part of a graph's pool and the default region's, and those of its like, can lend each other
  // free blocks: see runtime/allocate.cpp. Relaxed: it orders nothing.
  mutable std::atomic<bool> shares_graph_pools = false;
};

inline constexpr Region kDefaultRegion{"default"};
// It takes the place of that one while the program asks for classic memory.
inline constexpr Region kClassicDefaultRegion{"default", true};

struct SleepOrder {
  const Region* region;
  bool keep;
};

// What sleep has made of a block.
enum class Sleep : uint8_t {
  kAwake,
  // Its contents are in a backup.
  kKept,
  // The same, and they matter after a free too, as in a graph's pool.
  kKeptEvenIfFree,
  kLost,
  // It was shared, so its contents are wherever its extents' residences say.
  kShared,
};

// The part of a region that is asleep, or is falling asleep. Each list is in the order of
// addresses.
struct SleepingPart {
  std::vector<std::shared_ptr<Extent>> extents;
  // The blocks whose contents are kept. One may reach into an extent that stays awake.
  std::vector<Range> kept;
};

}  // namespace ipcrc
