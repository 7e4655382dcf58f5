// A heap on the test driver, with hooks that a test can script.
#pragma once

#include <doctest/doctest.h>

#include "heap/heap.h"
#include "test_driver.h"

namespace ipcrc {

inline const StreamHandle kMain = stream_number(0);
inline const StreamHandle kSide = stream_number(16);
inline const StreamHandle kThird = stream_number(32);

struct HeapFixture : Hooks {
  explicit HeapFixture(size_t total = 64 * kGiB) : driver(total) {}

  void reclaim(Urgency urgency) override { on_reclaim(urgency); }
  void entered_limbo(Slot slot) override { limbo.push_back(slot); }
  void extents_released(std::span<const ExtentId>) override {}

  size_t current(Gauge gauge) { return heap.statistics().read()(gauge).current; }
  size_t allocated() { return current(Gauge::kAllocatedBytes); }
  size_t active() { return current(Gauge::kActiveBytes); }
  size_t reserved() { return current(Gauge::kReservedBytes); }
  void validate() {
    heap.for_each_pool([](const Pool& pool) { pool.validate(); });
  }

  TestDriver driver;
  Marks marks;
  Heap heap{driver, marks, *this};
  std::function<void(Urgency)> on_reclaim = [](Urgency) {};
  std::vector<Slot> limbo;
};

inline uint64_t& word_at(Address address) {
  return *reinterpret_cast<uint64_t*>(address);
}

}  // namespace ipcrc
