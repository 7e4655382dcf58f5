// What the pinned heap counts.
#pragma once

#include "heap/statistics.h"
#include "memory/pinned_memory.h"

namespace ipcrc {

struct PinnedStats : PinnedMemory::Timings {
  size_t idle_bytes() const {
    return static_cast<size_t>(reserved_bytes.current - active_bytes.current);
  }

  // What the program has.
  Reading live_bytes;
  // That, and what waits for a stream or is kept for a graph.
  Reading active_blocks, active_bytes;
  Reading extents, reserved_bytes;
};

}  // namespace ipcrc
