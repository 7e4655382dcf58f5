// What the runtime tries when memory is short, and whom it tells of captures.
#include <doctest/doctest.h>

#include "pinned/pinned_heap.h"
#include "runtime/allocate.h"
#include "runtime/graphs.h"
#include "runtime/reclaim.h"
#include "test_driver.h"

using namespace ipcrc;

namespace {

// It writes down what it is asked, and so does the program's cache.
struct Program : Platform, StockAllocator {
  using Calls = std::vector<std::string>;
  static constexpr PoolId kPool{0, 1};
  static constexpr Address kStockBlock = 4096;

  Driver* find_driver(const Uuid&) override { return &gpu; }
  Driver& driver_at(int) override { return gpu; }
  StockAllocator* stock_allocator() override { return this; }
  void free_caches(Heap&, bool urgent) override { calls.push_back(urgent ? "urgent" : "caches"); }

  Address try_allocate(size_t, StreamHandle) override { return note("try", 0); }
  Address allocate(size_t, StreamHandle) override { return note("allocate", kStockBlock); }
  Address borrow(int, PoolId, size_t, StreamHandle) override { return note("borrow", kStockBlock); }
  size_t reserved_bytes(int) override { return stock_bytes; }
  void empty_cache() override { note("empty", stock_bytes = 0); }
  void follow_captures(int, const Captures& captures) override {
    stock_sees_a_capture = captures.under_way();
  }

  Address note(const char* call, Address result) {
    calls.push_back(call);
    return result;
  }
  Address make(size_t bytes) { return ipcrc::allocate(runtime, heap, bytes, kMain); }
  void route_all_to(PoolId pool) {
    begin_route(runtime, heap, pool, [](StreamHandle) { return true; });
  }
  Readings readings() { return heap.statistics().read(); }

  TestDriver gpu{64 * kMiB};
  Runtime runtime{*this, {}};
  Heap& heap = runtime.heap(gpu);
  Calls calls;
  size_t stock_bytes = 0;
  bool stock_sees_a_capture = false;
};

}  // namespace

TEST_CASE_FIXTURE(Program, "allocating, running out and emptying the cache never start sharing") {
  Heap::free(make(kMiB));
  CHECK_THROWS_AS(make(kGiB), OutOfMemory);
  collect(runtime);
  ipcrc::empty_cache(runtime);
  CHECK(readings()(Gauge::kReservedBytes).current == 0);
  CHECK(runtime.find_node() == nullptr);
}

TEST_CASE_FIXTURE(Program, "a cached block asks nobody, and growing asks only for what is idle") {
  Heap::free(make(8 * kMiB));
  CHECK(calls == Calls{"caches"});
  make(8 * kMiB);
  CHECK(calls == Calls{"caches"});
}

TEST_CASE_FIXTURE(Program, "the stock allocator's cache counts, and goes before a request fails") {
  stock_bytes = 60 * kMiB;
  make(8 * kMiB);
  CHECK(calls == Calls{"caches", "empty", "urgent"});
  CHECK(readings().retries == 1);
}

TEST_CASE_FIXTURE(Program, "a pool of the stock allocator's lends last, and only if it may") {
  make(60 * kMiB);
  heap.private_pools().retain(kPool, {.stock = true});
  CHECK_THROWS_AS(make(8 * kMiB), OutOfMemory);
  heap.private_pools().change_traits(kPool, [](PoolTraits& traits) { traits.lends = true; });
  calls.clear();
  CHECK(make(8 * kMiB) == kStockBlock);
  CHECK(calls == Calls{"caches", "empty", "urgent", "borrow"});
  CHECK(readings().failures == 1);
}

TEST_CASE_FIXTURE(Program, "our cache makes room when the stock allocator runs out") {
  Heap::free(make(60 * kMiB));
  heap.private_pools().retain(kPool, {.stock = true});
  route_all_to(kPool);
  calls.clear();
  CHECK(make(8 * kMiB) == kStockBlock);
  CHECK(calls == Calls{"try", "allocate"});
  CHECK(gpu.created_bytes() == 0);
}

TEST_CASE_FIXTURE(Program, "every part hears of a capture's end, and of its pool's") {
  PinnedHeap& pinned = runtime.pinned_heap(gpu, PinnedHeap::kNoLimit);
  const Address block = make(kMiB), staging = pinned.allocate(512);
  Heap::record_stream(block, {&gpu, kThird});
  gpu.current_stream = kSide;
  begin_route(runtime, heap, kPool, [this](StreamHandle on) { return is_capturing({&gpu, on}); });
  gpu.set_capturing(kSide, true);
  CHECK(stock_sees_a_capture);
  CHECK(runtime.captures().any_under_way());
  pinned.record_stream(staging, {&gpu, kSide});
  pinned.free(staging);
  Heap::free(block);
  CHECK_FALSE(heap.finish_waiting());
  CHECK(readings()(Gauge::kActiveBytes).current == kMiB);

  gpu.set_capturing(kSide, false);
  REQUIRE(end_route(runtime, heap, kPool));
  heap.finish_waiting();
  CHECK(readings()(Gauge::kActiveBytes).current == 0);
  CHECK_FALSE(stock_sees_a_capture);
  CHECK(pinned.stats().active_bytes.current == 512);
  release_pool(runtime, heap, kPool);
  CHECK(pinned.stats().active_bytes.current == 0);
}
