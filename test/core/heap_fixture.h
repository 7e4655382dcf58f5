// A heap on the test driver, with hooks that a test can script.
#pragma once

#include <doctest/doctest.h>

#include "runtime/allocate.h"
#include "test_driver.h"

namespace ipcrc {

struct HeapFixture : Platform, SharingHooks {
  explicit HeapFixture(size_t total = 64 * kGiB, ExtentPolicy policy = {})
      : driver(total), heap(driver, memory, policy, fences, journal, this, &progress) {}

  Address allocate(size_t bytes, StreamHandle stream, Placement placement = Placement::kAnywhere) {
    return ipcrc::allocate(runtime, heap, bytes, stream, placement);
  }

  Driver* find_driver(const Uuid&) override { return &driver; }
  Driver& driver_at(int) override { return driver; }
  void free_caches(Heap&, bool urgent) override { on_reclaim(urgent); }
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
  Runtime runtime{*this, {}};
  StreamFences& fences = runtime.fences();
  StreamProgress& progress = runtime.progress();
  Journal& journal = runtime.journal();
  MappedMemory memory{driver};
  Heap heap;
  std::function<void(bool urgent)> on_reclaim = [](bool) {};
  std::vector<Slot> limbo;
};

}  // namespace ipcrc
