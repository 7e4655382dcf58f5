// Reuse, within a capture, of blocks that its other streams have used.
#include "heap_fixture.h"

using namespace ipcrc;

namespace {

constexpr PoolId kGraph{1, 0};
constexpr size_t kSize = 8 * kMiB;

// kSide is being captured, and kThird has joined it to read `block`.
struct Forked : HeapFixture {
  Forked() {
    heap.captures().set_reuses_recorded_blocks(true);
    begin_capture(kGraph, driver.current_stream = kSide);
    block = allocate(kSize, kSide);
    driver.capture_kernel(kSide);
    driver.join_capture(kThird, kSide);
    driver.capture_kernel(kThird);
    Heap::record_stream(block, {&driver, kThird});
  }

  void join_third() {
    driver.join_capture(kSide, kThird);
    driver.capture_kernel(kSide);
  }
  void end() {
    driver.set_capturing(kThird, false);
    end_capture(kGraph, kSide);
    heap.finish_waiting();
  }

  Address block;
};

}  // namespace

TEST_CASE_FIXTURE(Forked,
                  "a recorded block is reused once its stream comes after the other's use") {
  Heap::free(block);
  driver.capture_kernel(kSide);
  CHECK(allocate(kSize, kSide) != block);
  join_third();
  // What the other stream does later can't touch the block.
  driver.capture_kernel(kThird);
  CHECK(allocate(kSize, kSide) == block);
}

TEST_CASE_FIXTURE(Forked, "a recorded block that is not reused comes back after the capture") {
  SUBCASE("no stream has joined") {
    Heap::free(block);
  }
  SUBCASE("the program has not asked for reuse") {
    heap.captures().set_reuses_recorded_blocks(false);
    Heap::free(block);
    join_third();
  }
  SUBCASE("a stream outside the capture has used it too") {
    Heap::record_stream(block, {&driver, kMain});
    Heap::free(block);
    join_third();
  }
  SUBCASE("a thread outside the capture frees it") {
    driver.current_stream = kMain;
    Heap::free(block);
    driver.current_stream = kSide;
    join_third();
  }
  CHECK(allocate(kSize, kSide) != block);
  CHECK(active() == 2 * kSize);
  end();
  CHECK(active() == kSize);
}
