#include <random>

#include "heap_fixture.h"

using namespace ipcrc;

namespace {

struct SmallDevice : HeapFixture {
  SmallDevice() : HeapFixture(64 * kMiB) {}
};

}  // namespace

TEST_CASE_FIXTURE(HeapFixture, "a freed block is reused at once by its stream, and by no other") {
  const Address first = allocate(4 * kMiB, kMain);
  driver.launch(kMain);
  CHECK(Heap::free(first).size);
  CHECK(allocate(4 * kMiB, kSide) != first);
  CHECK(allocate(4 * kMiB, kMain) == first);
}

TEST_CASE_FIXTURE(HeapFixture, "free blocks merge across extents") {
  const Address first = allocate(4 * kMiB, kMain), second = allocate(4 * kMiB, kMain);
  Heap::free(first);
  Heap::free(second);
  CHECK(allocate(10 * kMiB, kMain) == first);
  CHECK(reserved() == 10 * kMiB);
  CHECK(current(Gauge::kExtents) == 3);
}

TEST_CASE_FIXTURE(HeapFixture,
                  "a hole between free blocks is filled rather than a new end mapped") {
  const Address left = allocate(4 * kMiB, kMain), middle = allocate(4 * kMiB, kMain);
  const Address right = allocate(4 * kMiB, kMain);
  allocate(4 * kMiB, kMain);
  Heap::free(middle);
  heap.release_free_extents();
  Heap::free(left);
  Heap::free(right);
  CHECK(allocate(12 * kMiB, kMain) == left);
  CHECK(reserved() == 16 * kMiB);
}

TEST_CASE_FIXTURE(HeapFixture, "the number of extents grows far slower than the heap") {
  for (int i = 0; i < 8192; ++i) allocate(2 * kMiB, kMain);
  CHECK(current(Gauge::kExtents) < 2000);
  CHECK(reserved() <= allocated() + allocated() / 50);
}

TEST_CASE_FIXTURE(HeapFixture, "freeing what is not a live block is refused") {
  const Address block = allocate(4096, kMain);
  CHECK_FALSE(Heap::free(block + 512).size);
  CHECK_FALSE(Heap::free(reinterpret_cast<Address>(this)).size);
  CHECK_FALSE(Heap::free(UINTPTR_MAX).size);
  CHECK(Heap::free(block).size);
  CHECK_FALSE(Heap::free(block).size);
  validate();
}

TEST_CASE_FIXTURE(HeapFixture, "a block waits for every stream that was recorded on it") {
  const Address block = allocate(2 * kMiB, kMain);
  for (StreamHandle stream : {kSide, kThird}) {
    driver.launch(stream);
    Heap::record_stream(block + 4096, {&driver, stream});
  }
  Heap::free(block);
  CHECK(allocated() == 0);
  CHECK(active() == 2 * kMiB);
  driver.run(kSide);
  CHECK(allocate(2 * kMiB, kMain) != block);
  driver.run(kThird);
  CHECK(allocate(2 * kMiB, kMain) == block);
}

TEST_CASE_FIXTURE(HeapFixture, "a block used by a capturing stream waits for the capture's end") {
  const Address block = allocate(2 * kMiB, kMain);
  driver.launch(kSide);
  Heap::record_stream(block, {&driver, kSide});
  driver.set_capturing(kSide, true);
  Heap::free(block);
  heap.resume_after_capture();
  driver.set_capturing(kSide, false);
  heap.resume_after_capture();
  CHECK(allocate(2 * kMiB, kMain) != block);
  driver.run(kSide);
  CHECK(allocate(2 * kMiB, kMain) == block);
}

TEST_CASE_FIXTURE(HeapFixture, "a shared block stays allocated until its limbo ends") {
  const Address block = allocate(2 * kMiB, kMain);
  Heap::set_slot(block, 7);
  Heap::free(block);
  CHECK(limbo == std::vector<Slot>{7});
  heap.release_free_extents();
  CHECK(allocated() == 2 * kMiB);
  Heap::end_limbo(block);
  CHECK(allocated() == 0);
  CHECK(allocate(2 * kMiB, kMain) == block);
  CHECK(Heap::view(block)->slot == kNoSlot);
}

TEST_CASE_FIXTURE(HeapFixture, "an extent is unmapped only after the kernels queued on it") {
  const Address block = allocate(2 * kMiB, kMain);
  size_t mapped_for_kernel = 0;
  driver.launch(kMain, [&] { mapped_for_kernel = driver.mapped_bytes(); });
  Heap::free(block);
  heap.release_free_extents();
  CHECK(mapped_for_kernel == 2 * kMiB);
  CHECK(driver.created_bytes() == 0);
}

TEST_CASE_FIXTURE(SmallDevice, "memory cached for another stream is released before failing") {
  Heap::free(allocate(48 * kMiB, kSide));
  CHECK_NOTHROW(allocate(48 * kMiB, kMain));
  CHECK(heap.statistics().read().retries == 1);
  CHECK(heap.statistics().read().failures == 0);
}

TEST_CASE_FIXTURE(SmallDevice, "busy streams are waited for before failing") {
  const Address block = allocate(48 * kMiB, kMain);
  driver.launch(kSide);
  Heap::record_stream(block, {&driver, kSide});
  Heap::free(block);
  CHECK_NOTHROW(allocate(48 * kMiB, kMain));
  CHECK(driver.queued_commands(kSide) == 0);
}

TEST_CASE_FIXTURE(HeapFixture, "what the program's caches give up is used before the heap grows") {
  const Address block = allocate(8 * kMiB, kMain);
  on_reclaim = [&](bool) { Heap::free(block); };
  CHECK(allocate(8 * kMiB, kMain) == block);
  CHECK(reserved() == 8 * kMiB);
}

TEST_CASE_FIXTURE(SmallDevice, "running out says what was asked for, and harms nothing") {
  heap.supply().set_fraction(0.5);
  allocate(24 * kMiB, kMain);
  CHECK_THROWS_WITH_AS(
      allocate(10 * kMiB, kMain),
      doctest::Contains(
          "CUDA out of memory. Tried to allocate 10.00 MiB. GPU 0 has a total capacity of 64.00 "
          "MiB of which 40.00 MiB is free. 32.00 MiB allowed; Of the allocated memory 24.00 MiB is "
          "allocated by PyTorch, and 0 bytes is reserved by PyTorch but unallocated. This process "
          "has 24 MiB in live tensors"),
      OutOfMemory);
  CHECK_THROWS_WITH_AS(allocate(SIZE_MAX, kMain),
                       doctest::Contains("Tried to allocate more than 1EB memory"), OutOfMemory);
  CHECK_NOTHROW(allocate(8 * kMiB, kMain));
  CHECK(heap.statistics().read().failures == 2);
}

TEST_CASE_FIXTURE(HeapFixture, "a request that fails at its last extent leaves none behind") {
  driver.fail(TestDriver::Call::kMap, 2);
  CHECK_THROWS_WITH(allocate(3 * kGiB, kMain), "injected failure");
  CHECK(driver.created_bytes() == 0);
  CHECK(reserved() == 0);
  validate();
}

TEST_CASE_FIXTURE(HeapFixture, "a peer device can reach extents made before and after it asked") {
  TestDriver peer(kGiB, 1, 2);
  const Address before = allocate(2 * kMiB, kMain);
  CHECK_FALSE(peer.can_access(before));
  // A peer that was listed before its grants would be taken for done by the next to ask.
  peer.fail(TestDriver::Call::kGrant);
  CHECK_THROWS_WITH(driver.add_peer(peer), "injected failure");
  driver.add_peer(peer);
  CHECK(peer.can_access(before));
  CHECK(peer.can_access(allocate(2 * kMiB, kSide)));
}

TEST_CASE_FIXTURE(HeapFixture, "streams in a steady state at their peak take no shared lock") {
  const auto round = [&](bool at_once) {
    std::vector<Address> blocks;
    for (uintptr_t stream = 0; stream < 8; ++stream) {
      blocks.push_back(allocate(4096 * (1 + stream), stream_number(stream)));
      if (!at_once) Heap::free(blocks.back());
    }
    for (const Address block : blocks) Heap::free(block);
  };
  round(true);
  heap.statistics().reset_peaks();
  round(false);
  for (int warm_up = 0; warm_up < 20; ++warm_up) round(warm_up % 2);
  const int64_t before = heap.statistics().read().settlements;
  for (int i = 0; i < 100; ++i) round(i % 2);
  CHECK(heap.statistics().read().settlements == before);
}

TEST_CASE_FIXTURE(HeapFixture,
                  "more streams in turn than the peak has room for are seldom added up") {
  std::vector<Address> blocks;
  for (int i = 0; i < 8; ++i) blocks.push_back(allocate(4096, kMain));
  for (const Address block : blocks) Heap::free(block);
  const int64_t before = heap.statistics().read().sums;
  for (uintptr_t turn = 0; turn < 3200; ++turn) {
    Heap::free(allocate(4096, stream_number(turn % 32)));
  }
  const Readings after = heap.statistics().read();
  CHECK(after.sums - before < 3200 / 2);
  CHECK(after(Gauge::kAllocatedBytes).peak == 8 * 4096);
}

TEST_CASE_FIXTURE(HeapFixture, "a small block is found from any address inside it, and no other") {
  const Address first = allocate(512, kMain), second = allocate(kMiB, kMain);
  CHECK(Heap::view(first + 511)->range.start == first);
  CHECK(Heap::view(second + kMiB - 1)->range.start == second);
  CHECK_FALSE(Heap::view(second + kMiB));
  CHECK(Heap::has_block({second + 1, kMiB - 1}));
  CHECK_FALSE(Heap::has_block({first, 513}));
}

TEST_CASE_FIXTURE(HeapFixture, "a registrable block is aligned, and lies in one extent") {
  std::mt19937 random(1);
  std::vector<Address> live(64);
  for (int step = 0; step < 2000; ++step) {
    Address& block = live[random() % live.size()];
    Heap::free(block);
    const size_t size = 1 + random() % (size_t{512} << random() % 20);
    const bool registrable = random() % 2;
    block = allocate(size, kMain, registrable ? Placement::kRegistrable : Placement::kAnywhere);
    if (!registrable) continue;
    CHECK(block % kRegistrableAlignment == 0);
    CHECK(Heap::export_extents({block, size}).size() == 1);
  }
  validate();
}

TEST_CASE_FIXTURE(HeapFixture, "registrable and ordinary blocks reuse each other's memory") {
  const Address first = allocate(256 * kMiB, kMain, Placement::kRegistrable);
  Heap::free(first);
  CHECK(allocate(256 * kMiB, kMain) == first);
  Heap::free(first);
  CHECK(allocate(256 * kMiB, kMain, Placement::kRegistrable) == first);
  CHECK(reserved() == 256 * kMiB);
}
