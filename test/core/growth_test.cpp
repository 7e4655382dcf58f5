// Moving idle extents instead of growing.
#include "heap_fixture.h"

using namespace ipcrc;

namespace {

// Two free extents of 8 MiB, each between live blocks, so that 16 MiB fit nowhere.
struct Fragmented : HeapFixture {
  explicit Fragmented(ExtentPolicy policy = {}) : HeapFixture(64 * kGiB, policy) {
    for (Address& address : free) {
      address = heap.allocate(8 * kMiB, kMain);
      heap.allocate(2 * kMiB, kMain);
    }
    for (const Address address : free) Heap::free(address);
  }

  Address free[2];
};

}  // namespace

TEST_CASE_FIXTURE(Fragmented, "a stream's idle extents move to where they are needed") {
  const Address block = heap.allocate(18 * kMiB, kMain);
  word_at(block) = word_at(block + 18 * kMiB - 8) = 1;
  CHECK(reserved() == 22 * kMiB);
  CHECK(driver.created_bytes() == 22 * kMiB);
  CHECK(heap.statistics().read()(Gauge::kReservedBytes).peak == 22 * kMiB);
  validate();
}

TEST_CASE_FIXTURE(Fragmented,
                  "a moved extent stays at its old address until the stream has passed") {
  driver.launch(kMain);
  heap.allocate(16 * kMiB, kMain);
  CHECK_MESSAGE(driver.queued_commands(kMain) > 0, "the move waited for the stream");
  CHECK(heap.allocate(8 * kMiB, kMain) != free[0]);
  CHECK(driver.can_access(free[0]));
  driver.run(kMain);
  CHECK(heap.allocate(8 * kMiB, kMain) == free[0]);
  CHECK_FALSE(driver.can_access(free[1]));
}

TEST_CASE_FIXTURE(Fragmented, "a peer device can reach a moved extent") {
  TestDriver peer(kGiB, 1, 2);
  driver.add_peer(peer);
  const Address block = heap.allocate(16 * kMiB, kMain);
  REQUIRE(reserved() == 20 * kMiB);
  CHECK(peer.can_access(block));
  CHECK(peer.can_access(block + 8 * kMiB));
}

TEST_CASE_FIXTURE(Fragmented, "a move that fails changes nothing") {
  driver.fail(TestDriver::Call::kMap, 1);
  CHECK_THROWS_WITH(heap.allocate(16 * kMiB, kMain), "injected failure");
  CHECK(driver.mapped_bytes() == 20 * kMiB);
  CHECK(heap.allocate(8 * kMiB, kMain) == free[1]);
  validate();
}

TEST_CASE_FIXTURE(Fragmented, "an extent stays where it is if someone may count on that") {
  SUBCASE("a peer has it") {
    for (const Address address : free) Heap::export_extents({address, 1});
  }
  SUBCASE("a capture is under way") {
    begin_capture({1, 0}, kSide);
  }
  heap.allocate(16 * kMiB, kMain);
  CHECK(reserved() == 36 * kMiB);
}

TEST_CASE_FIXTURE(Fragmented, "another stream's extents are taken only while it is idle") {
  driver.launch(kMain);
  heap.allocate(8 * kMiB, kSide);
  CHECK(reserved() == 28 * kMiB);
  driver.run(kMain);
  heap.allocate(8 * kMiB, kSide);
  CHECK(reserved() == 28 * kMiB);
}

TEST_CASE_FIXTURE(HeapFixture, "a stream that may have been destroyed is left alone") {
  Heap::free(heap.allocate(8 * kMiB, kExternal));
  heap.allocate(8 * kMiB, kMain);
  CHECK(reserved() == 16 * kMiB);
}

TEST_CASE("streams that take turns stop passing memory back and forth") {
  HeapFixture fixture(kGiB, {.most_moves = 10});
  for (int turn = 0; turn < 2000; ++turn) {
    Heap::free(fixture.heap.allocate(8 * kMiB, turn % 2 ? kMain : kSide));
  }
  CHECK(fixture.heap.statistics().read()(Gauge::kExtents).lowered == 10);
  CHECK(fixture.reserved() == 16 * kMiB);
}

TEST_CASE("with fixed segments a block has one extent, and nothing moves or merges") {
  HeapFixture fixture(64 * kGiB, {.fixed = true});
  const Address first = fixture.heap.allocate(300 * kMiB, kMain);
  const Address second = fixture.heap.allocate(300 * kMiB, kMain);
  CHECK(fixture.current(Gauge::kExtents) == 2);
  Heap::free(first);
  Heap::free(second);
  fixture.heap.allocate(400 * kMiB, kMain);
  CHECK(fixture.reserved() == 1000 * kMiB);
  fixture.validate();
}
