// Moving idle extents instead of growing.
#include "heap_fixture.h"

using namespace ipcrc;

namespace {

// Two free extents of 8 MiB, each between live blocks, so that 16 MiB fit nowhere.
struct Fragmented : HeapFixture {
  explicit Fragmented(ExtentPolicy policy = {}) : HeapFixture(64 * kGiB, policy) {
    for (Address& address : free) {
      address = allocate(8 * kMiB, kMain);
      allocate(2 * kMiB, kMain);
    }
    for (const Address address : free) Heap::free(address);
  }

  Address free[2];
};

}  // namespace

TEST_CASE_FIXTURE(Fragmented, "a stream's idle extents move to where they are needed") {
  const Address block = allocate(18 * kMiB, kMain);
  word_at(block) = word_at(block + 18 * kMiB - 8) = 1;
  CHECK(reserved() == 22 * kMiB);
  CHECK(driver.created_bytes() == 22 * kMiB);
  CHECK(heap.statistics().read()(Gauge::kReservedBytes).peak == 22 * kMiB);
  validate();
}

TEST_CASE_FIXTURE(Fragmented, "a moved extent stays at its old address until the device is idle") {
  driver.launch(kThird, [&] { CHECK(driver.can_access(free[0])); });
  allocate(16 * kMiB, kMain);
  for (int i = 0; i < 1000; ++i) {
    Heap::free(allocate(1, kMain));
    if (i % 100 == 0) allocate(32 * kMiB, kMain);
  }
  CHECK_MESSAGE(driver.queued_commands(kThird) == 1, "growing waited for the device");
  CHECK(driver.can_access(free[0]));
  heap.release_free_extents();
  CHECK(driver.queued_commands(kThird) == 0);
  CHECK_FALSE(driver.can_access(free[0]));
  CHECK_FALSE(driver.can_access(free[1]));
}

TEST_CASE("a stream that has left too many addresses mapped grows instead") {
  Fragmented fixture({.most_vacated = 1});
  fixture.allocate(16 * kMiB, kMain);
  CHECK(fixture.reserved() == 28 * kMiB);
  CHECK(fixture.driver.mapped_bytes() == 36 * kMiB);
  fixture.allocate(16 * kMiB, kMain);
  CHECK(fixture.reserved() == 44 * kMiB);
}

TEST_CASE_FIXTURE(HeapFixture, "moves empty one free block before they cut into another") {
  std::vector<Address> freed;
  for (const auto& sizes : {std::vector{4, 4, 4, 4}, std::vector{2, 10, 2}}) {
    for (const size_t size : sizes) freed.push_back(allocate(size * kMiB, kMain));
    allocate(2 * kMiB, kMain);
  }
  for (const Address address : freed) Heap::free(address);
  allocate(18 * kMiB, kMain);
  CHECK(reserved() == 34 * kMiB);
  CHECK_MESSAGE(allocate(12 * kMiB, kMain) == freed[4], "the second block was cut up");
}

TEST_CASE_FIXTURE(Fragmented, "a peer device can reach a moved extent") {
  TestDriver peer(kGiB, 1, 2);
  driver.add_peer(peer);
  const Address block = allocate(16 * kMiB, kMain);
  REQUIRE(reserved() == 20 * kMiB);
  CHECK(peer.can_access(block));
  CHECK(peer.can_access(block + 8 * kMiB));
}

TEST_CASE_FIXTURE(Fragmented, "a move that fails changes nothing") {
  driver.fail(TestDriver::Call::kMap, 1);
  CHECK_THROWS_WITH(allocate(16 * kMiB, kMain), "injected failure");
  CHECK(driver.mapped_bytes() == 20 * kMiB);
  CHECK(allocate(8 * kMiB, kMain) == free[1]);
  validate();
}

TEST_CASE_FIXTURE(Fragmented, "an extent stays where it is if someone may count on that") {
  SUBCASE("a peer has it") {
    for (const Address address : free) Heap::export_extents({address, 1});
  }
  SUBCASE("a trace tracker may have registered it") {
    journal.note_tracker();
  }
  SUBCASE("a capture is under way") {
    begin_capture({1, 0}, kSide);
  }
  allocate(16 * kMiB, kMain);
  CHECK(reserved() == 36 * kMiB);
}

TEST_CASE_FIXTURE(Fragmented,
                  "a tracker of fixed segments hears of nothing else, and extents move") {
  struct : Tracer {
    Stack capture_stack(Occasion) override { return nullptr; }
    void trace(const TraceEvent&) override { ++events; }
    int events = 0;
  } static tracer;
  journal.attach_for_segments(tracer);
  Heap::free(allocate(16 * kMiB, kMain));
  CHECK(reserved() == 20 * kMiB);
  heap.release_free_extents();
  CHECK(tracer.events == 0);
  CHECK(journal.has_tracker());
}

TEST_CASE_FIXTURE(HeapFixture,
                  "an idle stream's extent is not taken from under a kernel elsewhere") {
  // Safe with the stock allocator, if kSide waits for kMain before it is next used.
  const Address block = allocate(8 * kMiB, kSide);
  word_at(block) = 7;
  uint64_t seen = 0;
  driver.launch(kMain, [&] { seen = word_at(block); });
  Heap::free(block);
  word_at(allocate(8 * kMiB, kMain)) = 8;
  driver.run(kMain);
  CHECK(seen == 7);
}

TEST_CASE("a stream that has used up its moves grows, and earns more by allocating") {
  Fragmented fixture({.largest_medium = 0, .most_moves = 1});
  fixture.allocate(16 * kMiB, kMain);
  CHECK(fixture.reserved() == 28 * kMiB);
  fixture.allocate(16 * kMiB, kMain);
  CHECK(fixture.reserved() == 44 * kMiB);
  for (int i = 0; i < 256; ++i) Heap::free(fixture.allocate(2 * kMiB, kMain));
  fixture.allocate(16 * kMiB, kMain);
  CHECK(fixture.reserved() == 52 * kMiB);
}

TEST_CASE_FIXTURE(HeapFixture, "a huge block has few extents, and one too large makes none") {
  allocate(40 * kGiB, kMain);
  CHECK(current(Gauge::kExtents) == 32);
  // As if another process had the rest.
  const auto theirs = memory.create(20 * kGiB);
  driver.fail(TestDriver::Call::kMap);
  CHECK_THROWS_AS(allocate(5 * kGiB, kMain), OutOfMemory);
}

TEST_CASE("with fixed segments a block has one extent, and nothing moves or merges") {
  HeapFixture fixture(64 * kGiB, {.fixed = true});
  const Address first = fixture.allocate(300 * kMiB, kMain);
  const Address second = fixture.allocate(300 * kMiB, kMain);
  CHECK(fixture.current(Gauge::kExtents) == 2);
  Heap::free(first);
  Heap::free(second);
  fixture.allocate(400 * kMiB, kMain);
  CHECK(fixture.reserved() == 1000 * kMiB);
  fixture.validate();
}

TEST_CASE("a pool that is being loaded takes few extents, unless memory is short") {
  const auto load = [](HeapFixture& on, bool with_frees) {
    for (int i = 0; i < 256; ++i) {
      if (with_frees) Heap::free(on.allocate(2 * kMiB, kMain));
      on.allocate(32 * kMiB, kMain);
    }
    on.validate();
  };
  HeapFixture roomy, working, tight(8 * kGiB);
  load(roomy, false);
  CHECK(roomy.current(Gauge::kExtents) < 80);
  CHECK(roomy.reserved() <= roomy.allocated() + ExtentPolicy().most_ahead);
  load(working, true);
  CHECK(working.reserved() <= working.allocated() + 16 * kMiB);
  load(tight, false);
  CHECK(tight.reserved() == 8 * kGiB);
}

TEST_CASE_FIXTURE(HeapFixture, "a few medium blocks that outlive a large one keep little memory") {
  Heap::free(allocate(2 * kGiB, kMain));
  for (int i = 0; i < 4; ++i) {
    allocate(3 * kMiB, kMain);
    Heap::free(allocate(200 * kMiB, kMain));
  }
  heap.release_free_extents();
  CHECK(reserved() == 12 * kMiB);
}

TEST_CASE("medium blocks take the large ones' free memory beyond a bound, or if they must") {
  HeapFixture roomy, full(kGiB);
  for (HeapFixture* fixture : {&roomy, &full}) {
    Heap::free(fixture->allocate(kGiB, kMain));
    for (int i = 0; i < 256; ++i) fixture->allocate(4 * kMiB, kMain);
  }
  CHECK(roomy.reserved() == kGiB + ExtentPolicy().medium_pool);
  CHECK(full.heap.statistics().read().retries == 0);
}
