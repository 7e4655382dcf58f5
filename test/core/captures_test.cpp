// The record of captures, and what the heap does about them.
#include <future>

#include "eventually.h"
#include "heap_fixture.h"

using namespace ipcrc;

namespace {

constexpr PoolId kGraph{1, 0};

struct Capturing : HeapFixture {
  Capturing() : HeapFixture(128 * kMiB) {}

  // A block of kMain's that `stream` is still reading.
  Address read_by(StreamHandle stream) {
    const Address block = allocate(2 * kMiB, kMain);
    Heap::record_stream(block, {&driver, stream});
    driver.launch(stream);
    return block;
  }
  void announce() {
    heap.private_pools().begin_route(kGraph, [](StreamHandle) { return false; }, kSide);
  }
  size_t reserved_after_emptying() {
    heap.release_free_extents();
    return reserved();
  }
};

template <class Action>
void on_another_thread(Action action) {
  std::thread(action).join();
}

}  // namespace

TEST_CASE_FIXTURE(Capturing, "a free queues nothing once a capture is announced") {
  const Address first = read_by(kSide), second = read_by(kThird);
  announce();
  on_another_thread([&] { Heap::free(first), Heap::free(second); });
  CHECK(driver.queued_commands(kSide) == 1);
  CHECK_MESSAGE(driver.queued_commands(kThird) == 1, "any stream may be about to join");
  driver.set_capturing(kSide, true);
  end_capture(kGraph, kSide);
  CHECK(active() == 4 * kMiB);
  CHECK(reserved_after_emptying() == 0);
}

TEST_CASE_FIXTURE(Capturing, "a capture waits for a free that has found its stream not capturing") {
  const Address block = read_by(kSide);
  std::future<void> capture;
  driver.after_state = [&] {
    capture = std::async(std::launch::async, [&] { begin_capture(kGraph, kSide); });
    CHECK(capture.wait_for(std::chrono::milliseconds(50)) == std::future_status::timeout);
  };
  CHECK_NOTHROW(Heap::free(block));
  capture.get();
}

TEST_CASE_FIXTURE(Capturing, "a thread that has no part in a capture never asks for its id") {
  const Address block = read_by(kSide);
  begin_capture(kGraph, kSide);
  on_another_thread([&] {
    Heap::free(block);
    allocate(8 * kMiB, kMain);
    heap.release_free_extents();
  });
  CHECK(driver.capture_id_queries == 0);
}

TEST_CASE_FIXTURE(Capturing, "a capture goes on while it has left its pool") {
  Heap::free(allocate(2 * kMiB, kMain));
  begin_capture(kGraph, kSide);
  heap.private_pools().end_route(kGraph);
  CHECK(reserved_after_emptying() == 2 * kMiB);
  CHECK(heap.private_pools().graph_of(kSide) == kGraph);
  CHECK(Heap::view(allocate(1, kSide))->pool == kDefaultPool);
}

TEST_CASE_FIXTURE(Capturing, "a capture that failed in a thread that has ended freezes nothing") {
  bool allocates = false;
  SUBCASE("before it allocated") {}
  SUBCASE("after it allocated") {
    allocates = true;
  }
  on_another_thread([&] {
    begin_capture(kGraph, kSide);
    if (allocates) Heap::free(allocate(2 * kMiB, kSide));
    driver.set_capturing(kSide, false);
  });
  Heap::free(allocate(2 * kMiB, kMain));
  CHECK(reserved_after_emptying() == 0);
  CHECK_FALSE(heap.private_pools().routing());
}

TEST_CASE_FIXTURE(Capturing, "a capture that failed in a thread that idles on freezes nothing") {
  Heap::free(allocate(2 * kMiB, kMain));
  announce();
  on_another_thread([&] { CHECK(eventually([&] { return reserved_after_emptying() == 0; })); });
}

TEST_CASE_FIXTURE(Capturing, "a graph keeps its pool while its thread is about to end the route") {
  begin_capture(kGraph, kSide);
  Heap::free(allocate(2 * kMiB, kSide));
  driver.set_capturing(kSide, false);
  on_another_thread([&] { CHECK(reserved_after_emptying() == 2 * kMiB); });
}

TEST_CASE_FIXTURE(Capturing, "a foreign graph's temporaries are its own for as long as it lives") {
  Heap::free(allocate(8 * kMiB, kSide));
  driver.set_capturing(kSide, true);
  const Address temporary = allocate(8 * kMiB, kSide);
  Heap::free(temporary);
  driver.set_capturing(kSide, false);
  const Address later = allocate(16 * kMiB, kSide);
  word_at(later) = word_at(later + 8 * kMiB) = 1;
  word_at(temporary) = 2;
  CHECK(word_at(later) + word_at(later + 8 * kMiB) == 2);
  Heap::free(later);
  CHECK(reserved_after_emptying() == 8 * kMiB);
  CHECK(driver.can_access(temporary));
  driver.destroy_graphs();
  CHECK(reserved_after_emptying() == 0);
}

TEST_CASE_FIXTURE(Capturing, "a foreign graph's small temporary never ends up in a large block") {
  SUBCASE("it came from the cache") {
    Heap::free(allocate(512, kSide));
  }
  SUBCASE("the heap grew for it") {}
  driver.set_capturing(kSide, true);
  const Address temporary = allocate(512, kSide);
  Heap::free(temporary);
  driver.set_capturing(kSide, false);
  const Address later = allocate(2 * kMiB, kSide);
  word_at(later) = 1;
  word_at(temporary) = 2;
  CHECK(word_at(later) == 1);
}

TEST_CASE_FIXTURE(Capturing, "emptying the cache breaks no foreign capture on another stream") {
  Heap::free(allocate(2 * kMiB, kMain));
  driver.launch(kMain);
  driver.set_capturing(kThird, true);
  CHECK(reserved_after_emptying() == 0);
  CHECK(driver.queued_commands(kMain) == 0);
}

TEST_CASE_FIXTURE(Capturing, "a foreign graph needs no more memory than on the stock allocator") {
  Heap::free(allocate(100 * kMiB, kSide));
  driver.set_capturing(kSide, true);
  const Address temporary = allocate(100 * kMiB, kSide);
  Heap::free(temporary);
  driver.set_capturing(kSide, false);
  CHECK(reserved_after_emptying() == 100 * kMiB);
  CHECK(driver.can_access(temporary));
  CHECK(allocate(100 * kMiB, kSide) == temporary);
}

TEST_CASE_FIXTURE(Capturing, "a foreign graph that lives keeps no other's memory") {
  for (const size_t size : {2 * kMiB, 64 * kMiB}) {
    driver.set_capturing(kSide, true);
    Heap::free(allocate(size, kSide));
  }
  driver.set_capturing(kSide, false);
  driver.destroy_graphs(/*kept=*/1);
  CHECK(reserved_after_emptying() == 2 * kMiB);
}

TEST_CASE_FIXTURE(Capturing, "a capture that failed unseen does not take the next for its own") {
  announce();
  on_another_thread([&] {
    begin_capture({2, 0}, kSide);
    CHECK(heap.private_pools().graph_of(kSide) == PoolId{2, 0});
  });
}

TEST_CASE_FIXTURE(Capturing, "a failed capture's stream is not asked once it may be destroyed") {
  driver.current_stream = kSide;
  heap.private_pools().begin_route(kGraph, [](StreamHandle) { return false; }, kSide, false);
  driver.set_capturing(kSide, true);
  SUBCASE("it was seen") {
    REQUIRE(heap.private_pools().graph_of(kSide) == kGraph);
  }
  SUBCASE("it was not") {}
  driver.current_stream = kMain;
  Heap::free(allocate(2 * kMiB, kMain));
  CHECK(reserved_after_emptying() == 2 * kMiB);
  driver.set_capturing(kSide, false);
  driver.destroy_graphs();
  driver.destroy(kSide);
  CHECK(eventually([&] { return reserved_after_emptying() == 0; }));
}

TEST_CASE_FIXTURE(Capturing, "emptying one pool does not wait for another's blocks") {
  Heap::free(read_by(kSide));
  heap.release_free_extents(kGraph);
  CHECK(driver.queued_commands(kSide) > 0);
}

TEST_CASE_FIXTURE(Capturing, "a block that was freed in a foreign capture comes back after it") {
  const Address block = read_by(kSide);
  driver.run(kSide);
  driver.set_capturing(kSide, true);
  Heap::free(block);
  driver.set_capturing(kSide, false);
  CHECK(allocate(2 * kMiB, kMain) == block);
}
