// A heap on the test driver, with hooks that a test can script.
#pragma once

#include <doctest/doctest.h>

#include "heap/heap.h"
#include "test_driver.h"

namespace ipcrc {

struct HeapFixture : Hooks {
  explicit HeapFixture(size_t total = 64 * kGiB, ExtentPolicy policy = {})
      : driver(total), heap(driver, policy, fences, journal, *this) {}

  Stream current_stream(Driver&) override { return {&driver, kMain}; }
  std::string describe_limbo(const Driver&) override { return {}; }
  void reclaim(Heap&, Urgency urgency) override { on_reclaim(urgency); }
  void entered_limbo(Slot slot) override { limbo.push_back(slot); }
  void extents_released(std::span<const ExtentId>) override {}

  // These two do what PyTorch's CUDAGraph does.
  void begin_capture(PoolId pool, StreamHandle stream) {
    const auto filter = [this, stream](StreamHandle other) {
      return other == stream && is_capturing({&driver, stream});
    };
    heap.private_pools().begin_route(pool, filter, stream);
    driver.set_capturing(stream, true);
  }
  void end_capture(PoolId pool, StreamHandle stream) {
    driver.set_capturing(stream, false);
    REQUIRE(heap.private_pools().end_route(pool));
    heap.resume_after_capture();
  }

  size_t current(Gauge gauge) { return heap.statistics().read()(gauge).current; }
  size_t allocated() { return current(Gauge::kAllocatedBytes); }
  size_t active() { return current(Gauge::kActiveBytes); }
  size_t reserved() { return current(Gauge::kReservedBytes); }
  void validate() {
    heap.for_each_pool([](const Pool& pool) { pool.validate(); });
  }

  TestDriver driver;
  StreamFences fences;
  Journal journal;
  Heap heap;
  std::function<void(Urgency)> on_reclaim = [](Urgency) {};
  std::vector<Slot> limbo;
};

}  // namespace ipcrc
