// The pools of graphs and MemPools.
#include "heap/checkpoint.h"
#include "heap/snapshot.h"
#include "heap_fixture.h"

using namespace ipcrc;

namespace {

constexpr PoolId kGraph{1, 0};
constexpr PoolId kMemPool{0, 1};

struct Pools : HeapFixture {
  Pools() : HeapFixture(128 * kMiB) {}

  // As use_mem_pool does.
  Address allocate_in(PoolId pool, size_t size) {
    heap.private_pools().begin_route(pool, [](StreamHandle) { return true; }, kMain);
    const Address address = allocate(size, kMain);
    heap.private_pools().end_route(pool);
    heap.private_pools().release(pool);
    return address;
  }
};

}  // namespace

TEST_CASE_FIXTURE(Pools, "a graph's pool keeps its free memory to itself while it has users") {
  begin_capture(kGraph, kSide);
  const Address captured = allocate(2 * kMiB, kSide), eager = allocate(2 * kMiB, kMain);
  Heap::free(captured);
  Heap::free(eager);
  CHECK(allocate(2 * kMiB, kSide) == captured);
  Heap::free(captured);
  heap.release_free_extents();
  CHECK_MESSAGE(reserved() == 4 * kMiB, "releasing waits for the device, which breaks a capture");
  end_capture(kGraph, kSide);

  const Address later = allocate(2 * kMiB, kSide);
  CHECK(later != captured);
  Heap::free(later);
  heap.release_free_extents();
  CHECK(reserved() == 2 * kMiB);
  const size_t arenas = driver.reservations();
  heap.private_pools().release(kGraph);
  heap.release_free_extents();
  CHECK(reserved() == 0);
  CHECK(driver.reservations() == arenas - 1);
  CHECK(heap.statistics().read().private_pools.at(kGraph)[0] ==
        Reading{0, 2 * kMiB, 2 * kMiB, 2 * kMiB});
}

TEST_CASE_FIXTURE(Pools, "the heap recovers from a capture that failed and was never ended") {
  begin_capture(kGraph, kSide);
  Heap::free(allocate(2 * kMiB, kSide));
  driver.set_capturing(kSide, false);
  heap.release_free_extents();
  CHECK(reserved() == 0);
  CHECK_FALSE(heap.private_pools().routing());
}

TEST_CASE_FIXTURE(Pools, "a failed capture that is cleaned up late releases its pool only once") {
  begin_capture(kGraph, kSide);
  end_capture(kGraph, kSide);
  begin_capture(kGraph, kSide);
  driver.set_capturing(kSide, false);
  REQUIRE(heap.private_pools().end_failed_captures());
  CHECK(heap.private_pools().end_route(kGraph));
  heap.private_pools().release(kGraph);
  CHECK(heap.private_pools().users(kGraph) == 1);
}

TEST_CASE_FIXTURE(Pools, "a MemPool's segments are single extents, numbered as they were made") {
  heap.private_pools().retain(kMemPool, {.fixed = true});
  const Address first = allocate_in(kMemPool, 12 * kMiB), second = allocate_in(kMemPool, 12 * kMiB);
  Heap::free(first);
  Heap::free(second);
  allocate_in(kMemPool, 20 * kMiB);
  allocate(kMiB, kMain);
  std::vector<SegmentView> segments = snapshot(heap, kMemPool);
  std::ranges::sort(segments, {}, &SegmentView::first_extent);
  REQUIRE(segments.size() == 3);
  CHECK(segments[0].range == Range{first, 12 * kMiB});
  CHECK(segments[1].range == Range{second, 12 * kMiB});
  CHECK(Heap::export_extents(segments[2].range).size() == 1);
  CHECK_FALSE(Heap::is_recycled(first));
}

TEST_CASE_FIXTURE(Pools, "a pool that splits nothing gives each block a segment") {
  heap.private_pools().retain(kMemPool, {.fixed = true, .no_split = true});
  allocate_in(kMemPool, 4 * kMiB);
  allocate_in(kMemPool, 4 * kMiB);
  CHECK(snapshot(heap, kMemPool).size() == 2);
  CHECK(allocated() == 40 * kMiB);
}

TEST_CASE_FIXTURE(Pools, "only a pool that lends serves an ordinary request, and only at need") {
  heap.private_pools().retain(kMemPool, {.fixed = true});
  const Address inside = allocate_in(kMemPool, 100 * kMiB);
  Heap::free(inside);
  CHECK_THROWS_WITH(allocate(50 * kMiB, kMain),
                    doctest::Contains("100 MiB is free inside MemPools"));
  heap.private_pools().change_traits(kMemPool, [](PoolTraits& traits) { traits.lends = true; });
  CHECK(allocate(20 * kMiB, kMain) != inside);
  CHECK(allocate(50 * kMiB, kMain) == inside);
}

TEST_CASE_FIXTURE(Pools, "a request inside a MemPool gets memory that is cached outside it") {
  heap.private_pools().retain(kMemPool, {.fixed = true});
  Heap::free(allocate(100 * kMiB, kMain));
  CHECK_NOTHROW(allocate_in(kMemPool, 100 * kMiB));
}

TEST_CASE_FIXTURE(Pools, "a pool with its own allocator gets nothing from the heap") {
  heap.private_pools().retain(kMemPool, {.stock = true});
  heap.private_pools().begin_route(kMemPool, [](StreamHandle) { return true; }, kMain);
  CHECK(heap.allocate_cached(kMiB, kMain) == 0);
  CHECK(heap.request_for(kMiB, kMain).pool.traits.stock);
  CHECK(reserved() == 0);
}

TEST_CASE_FIXTURE(Pools,
                  "a graph's pool counts as recycled once it is warmed up in or checkpointed") {
  begin_capture(kGraph, kSide);
  const Address block = allocate(kMiB, kSide);
  end_capture(kGraph, kSide);
  CHECK_FALSE(Heap::is_recycled(block));
  SUBCASE("warm-up") {
    allocate_in(kGraph, kMiB);
  }
  SUBCASE("checkpoint") {
    Checkpoint(heap, kGraph);
  }
  CHECK(Heap::is_recycled(block));
}

TEST_CASE_FIXTURE(Pools, "a restore refuses to take a block from other processes") {
  begin_capture(kGraph, kSide);
  const Address own = allocate(kMiB, kSide), shared = allocate(kMiB, kSide);
  end_capture(kGraph, kSide);
  Heap::set_slot(shared, 0);
  CHECK_THROWS_WITH(Checkpoint(heap, kGraph).restore(heap), doctest::Contains("Share a clone()"));
  CHECK(Heap::view(own).has_value());
}

TEST_CASE_FIXTURE(Pools, "a block can be had at an address, if that is free") {
  const Address start = allocate(8 * kMiB, kMain);
  CHECK_THROWS(heap.allocate_at({start + kMiB, kMiB}, kMiB));
  Heap::free(start);
  CHECK(heap.allocate_at({start + kMiB, kMiB}, kMiB) == start + kMiB);
  for (const Range taken :
       {Range{start, 2 * kMiB}, {start + 7 * kMiB, 2 * kMiB}, {start + 8, 512}, {512, 512}}) {
    CHECK_THROWS_WITH(heap.allocate_at(taken, taken.size), doctest::Contains("not free memory"));
  }
  CHECK(allocated() == kMiB);
  validate();
}
