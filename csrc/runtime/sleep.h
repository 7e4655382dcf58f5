// Sleep and wake as the program asks for them: with the caches, the peers and the other devices.
#pragma once

#include "ipc/residence/residence.h"
#include "runtime/runtime.h"
#include "sleep/sleeper.h"

namespace ipcrc {

// Those of the devices on which this process has memory of its own, or has received some.
std::vector<Heap*> heaps_that_can_sleep(Runtime& runtime);

struct SleepOutcome {
  size_t released_bytes = 0;
  // These stay awake. See FallingAsleep and Holder::Slept.
  size_t registered_bytes = 0;
  size_t stuck_bytes = 0;
};

// Empties the regions' caches, and puts the rest to sleep. The bytes are of all `heaps` together.
SleepOutcome sleep_regions(Runtime& runtime, std::span<Heap* const> heaps,
                           std::span<const SleepOrder> orders);
// Throws NoRoom if a device has too little memory. The regions then stay asleep on that one.
void wake_regions(Runtime& runtime, std::span<Heap* const> heaps,
                  std::span<const Region* const> regions);
// Makes received extents resident, for as long as the result lives. It throws as a wake does.
std::vector<Residence::Waking> make_resident(Runtime& runtime,
                                             std::span<const ResidencePtr> asleep);

// Throws std::invalid_argument, saying why, unless `bytes` are asleep and kept.
Backup::View view_backup(Runtime& runtime, Range bytes);
void drop_backups(Runtime& runtime);

}  // namespace ipcrc
