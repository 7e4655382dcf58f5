// What regions() says.
#pragma once

#include <set>

#include "runtime/runtime.h"

namespace ipcrc {

struct RegionReport {
  const Region* region;
  size_t used_bytes = 0;
  bool asleep = false;
  size_t backup_bytes = 0;
  // The other processes that keep its shared memory on the device.
  std::set<int64_t> awake_pids = {};
};
// The regions that have memory or a backup there, awake or asleep.
std::vector<RegionReport> report_regions(Runtime& runtime, Heap& heap);

}  // namespace ipcrc
