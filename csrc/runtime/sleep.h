// Sleep and wake as the program asks for them: with the caches, the peers and the other devices.
#pragma once

#include <set>

#include "runtime/runtime.h"
#include "sleep/sleeper.h"

namespace ipcrc {

// Empties the regions' caches, and puts the rest to sleep. The bytes are of all `heaps` together.
Sleeper::Slept sleep_regions(Runtime& runtime, std::span<Heap* const> heaps,
                             std::span<const Sleeper::Order> orders);
// Throws NoRoom if a device has too little memory. The regions then stay asleep on that one.
void wake_regions(Runtime& runtime, std::span<Heap* const> heaps,
                  std::span<const Region* const> regions);

struct RegionReport {
  const Region* region;
  size_t used_bytes = 0;
  Sleeper::Status status = {};
  // The processes that hold its blocks.
  std::set<int64_t> holders = {};
};
// The regions that have memory or a backup there, awake or asleep.
std::vector<RegionReport> report_regions(Runtime& runtime, Heap& heap);

}  // namespace ipcrc
