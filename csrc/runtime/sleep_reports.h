// What regions(), stats() and `ps` say of sleep.
#pragma once

#include <set>

#include "ipc/wire/usage_summary.h"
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

// A shared backup counts for the process that has last written it, and for all once that has ended.
struct SleepTotals {
  size_t sleeping_bytes = 0;
  size_t backup_bytes = 0;
  size_t copied_bytes = 0;
};
SleepTotals sleep_totals(Runtime& runtime, Heap& heap);
void add_sleep_to(Runtime& runtime, UsageSummary& summary);

}  // namespace ipcrc
