// What the pinned heap counts.
#pragma once

#include "heap/statistics.h"

namespace ipcrc {

struct PinnedStats {
  struct Count : Reading {
    void raise(size_t amount) {
      raised += static_cast<int64_t>(amount);
      peak = std::max(peak, current += static_cast<int64_t>(amount));
    }
    void lower(size_t amount) {
      lowered += static_cast<int64_t>(amount);
      current -= static_cast<int64_t>(amount);
    }
  };

  struct Timing {
    void add(Duration time) {
      shortest = shortest == Duration::zero() ? time : std::min(shortest, time);
      longest = std::max(longest, time);
      total += time;
      ++count;
    }

    Duration total{}, shortest{}, longest{};
    int64_t count = 0;
  };

  size_t idle_bytes() const {
    return static_cast<size_t>(reserved_bytes.current - active_bytes.current);
  }

  void reset_peaks() {
    for (Count* one : counts()) one->peak = one->current;
    for (Timing* one : {&pinning, &unpinning}) one->shortest = one->longest = {};
  }
  void reset_accumulated() {
    for (Count* one : counts()) one->raised = one->lowered = 0;
    for (Timing* one : {&pinning, &unpinning}) *one = {{}, one->shortest, one->longest};
  }

  // What the program has.
  Count live_bytes;
  // That, and what waits for a stream or is kept for a graph.
  Count active_blocks, active_bytes;
  Count extents, reserved_bytes;
  Timing pinning, unpinning;

 private:
  std::array<Count*, 5> counts() {
    return {&live_bytes, &active_blocks, &active_bytes, &extents, &reserved_bytes};
  }
};

}  // namespace ipcrc
