// A runtime on one test driver, with two regions and blocks that are filled with patterns.
#pragma once

#include <doctest/doctest.h>

#include "runtime/allocate.h"
#include "runtime/graphs.h"
#include "runtime/reclaim.h"
#include "runtime/sleep.h"
#include "test_driver.h"

namespace ipcrc {

inline constexpr Region kWeights{"weights"}, kCache{"cache"};

// One word in so many bytes has the pattern, and so does the last.
inline constexpr size_t kPatternStep = 256 * 1024;

inline void fill_with(Range bytes, uint64_t pattern) {
  for (size_t at = 0; at < bytes.size; at += kPatternStep) word_at(bytes.start + at) = pattern;
  word_at(bytes.end() - 8) = pattern;
}

inline bool has_pattern(Range bytes, uint64_t pattern) {
  bool whole = word_at(bytes.end() - 8) == pattern;
  for (size_t at = 0; at < bytes.size; at += kPatternStep)
    whole &= word_at(bytes.start + at) == pattern;
  return whole;
}

struct SleepFixture : Platform {
  explicit SleepFixture(size_t total = 256 * kMiB) : gpu(total) {}

  Driver* find_driver(const Uuid&) override { return &gpu; }
  Driver& driver_at(int) override { return gpu; }

  Range make(size_t size, uint64_t pattern, const Region& region = kWeights,
             StreamHandle stream = kMain) {
    const Range block{allocate(runtime, heap, size, stream, Placement::kAnywhere, region), size};
    fill_with(block, pattern);
    return block;
  }
  SleepOutcome sleep(const Region& region = kWeights, bool keep = true) {
    const SleepOrder order{&region, keep};
    return sleep_regions(runtime, heaps, {&order, 1});
  }
  void wake(const Region& region = kWeights) {
    const Region* const one = &region;
    wake_regions(runtime, heaps, {&one, 1});
  }
  Sleeper& sleeper() { return runtime.sleeper(heap); }
  size_t backup_bytes(const Region& region = kWeights) {
    return sleeper().statuses()[&region].backup_bytes;
  }
  size_t reserved() { return heap.statistics().current(Gauge::kReservedBytes); }
  void validate() {
    heap.for_each_pool([](const Pool& pool) { pool.validate(); });
  }

  TestDriver gpu;
  Runtime runtime{*this, {}};
  Heap& heap = runtime.heap(gpu);
  Heap* const heaps[1] = {&heap};
};

}  // namespace ipcrc
