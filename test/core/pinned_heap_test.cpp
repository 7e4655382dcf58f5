// The pinned heap, on real host memory and streams that lag.
#include "pinned/pinned_heap.h"

#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <random>

#include "eventually.h"
#include "heap_fixture.h"

using namespace ipcrc;

namespace {

constexpr PoolId kGraph{1, 0}, kOtherGraph{2, 0};

struct Pinned {
  ~Pinned() {
    validate();
    for (const StreamHandle stream : {kMain, kSide, kThird}) gpu.run(stream);
  }

  void validate() {
    heap.heap().for_each_pool([](const Pool& pool) { pool.validate(); });
  }
  // The copy checks that the block still holds what it did when the copy was queued.
  void copy_from(Address block, StreamHandle stream) {
    const uint64_t number = word_at(block) = ++copies;
    gpu.launch(stream, [=] { CHECK(word_at(block) == number); });
    REQUIRE(heap.record_stream(block, {&gpu, stream}));
  }
  Address stage(size_t bytes, StreamHandle stream) {
    const Address block = heap.allocate(bytes);
    copy_from(block, stream);
    heap.free(block);
    return block;
  }
  void begin(PoolId graph) {
    const auto filter = [this](StreamHandle stream) {
      return stream == kSide && is_capturing({&gpu, kSide});
    };
    pools.begin_route(graph, filter, kSide);
    gpu.set_capturing(kSide, true);
  }
  void end(PoolId graph) {
    gpu.set_capturing(kSide, false);
    REQUIRE(pools.end_route(graph));
    heap.follow_graphs();
  }
  void release(PoolId graph) {
    pools.release(graph);
    heap.follow_graphs();
  }
  Address allocate_on(StreamHandle stream, size_t bytes) {
    return heap.allocate(bytes, Stream{&gpu, stream});
  }
  size_t active() { return heap.stats().active_bytes.current; }
  size_t reserved() { return heap.stats().reserved_bytes.current; }

  TestDriver gpu;
  CaptureRecord captures;
  Journal journal;
  PrivatePools pools{gpu, captures.of(gpu), nullptr};
  PinnedHeap heap{gpu, captures, journal, [this](Driver&) -> PrivatePools& { return pools; }};
  std::atomic<uint64_t> copies = 0;
};

// How often the heap's thread has gone to sleep, or nothing if there is none.
std::optional<long> sleeps_of_thread() {
  for (const auto& task : std::filesystem::directory_iterator("/proc/self/task")) {
    std::ifstream status(task.path() / "status");
    std::string word;
    if (status >> word >> word; word != "ipcrc-pinned") continue;
    while (status >> word && word != "voluntary_ctxt_switches:") {
    }
    long count = 0;
    status >> count;
    return count;
  }
  return std::nullopt;
}

}  // namespace

TEST_CASE_FIXTURE(Pinned, "a pinned block lies in one extent, and little more is pinned") {
  size_t asked = 0;
  for (const size_t bytes : {kMiB * 33, kMiB * 11 + 1, kMiB * 3, kMiB * 3, kMiB + 1, kMiB + 1}) {
    const Address block = heap.allocate(bytes);
    CHECK(gpu.is_attached({block, bytes}));
    CHECK(block % 4096 == 0);
    CHECK_FALSE_MESSAGE(Heap::has_block({block, bytes}), "no peer could map it");
    asked += bytes;
  }
  CHECK(reserved() <= asked + asked / 100);
  CHECK(gpu.attached_bytes() == reserved());
}

TEST_CASE_FIXTURE(Pinned, "free pinned blocks merge within an extent, and never across two") {
  const Address first = heap.allocate(4 * kMiB), second = heap.allocate(4 * kMiB);
  heap.free(first);
  heap.free(second);
  const Address halves[] = {heap.allocate(2 * kMiB), heap.allocate(2 * kMiB)};
  CHECK(reserved() == 8 * kMiB);
  for (const Address half : halves) heap.free(half);
  CHECK(gpu.is_attached({heap.allocate(8 * kMiB), 8 * kMiB}));
  CHECK(reserved() == 16 * kMiB);
}

TEST_CASE_FIXTURE(Pinned, "a small block does not keep a huge extent from being released") {
  const Address huge = heap.allocate(160 * kMiB);
  heap.free(huge);
  SUBCASE("it has an extent of its own") {
    heap.allocate(2 * kMiB);
    heap.empty_cache();
    CHECK(reserved() == 2 * kMiB);
  }
  SUBCASE("unless there can be none") {
    gpu.fail(TestDriver::Call::kAttach);
    CHECK(heap.allocate(2 * kMiB) == huge);
  }
}

TEST_CASE_FIXTURE(Pinned, "a slow copy holds up its own block and no other") {
  const Address slow = stage(2 * kMiB, kSide);
  for (int i = 0; i < 50; ++i) {
    CHECK(stage(2 * kMiB, kMain) != slow);
    gpu.run(kMain);
  }
  CHECK(reserved() == 4 * kMiB);
  CHECK(eventually([&] { return active() == 2 * kMiB; }));
  CHECK(never([&] { return active() == 0; }));
  gpu.run(kSide);
  CHECK(eventually([&] { return active() == 0; }));
}

TEST_CASE_FIXTURE(Pinned, "a block waits for every stream that used any part of it") {
  const Address block = heap.allocate(4096);
  copy_from(block, kMain);
  copy_from(block + 1024, kSide);
  heap.free(block);
  CHECK_FALSE(heap.record_stream(block, {&gpu, kMain}));
  CHECK_FALSE(heap.record_stream(address_of(&block), {&gpu, kMain}));
  gpu.run(kMain);
  CHECK(never([&] { return active() == 0; }));
  gpu.run(kSide);
  CHECK(eventually([&] { return active() == 0; }));
}

TEST_CASE_FIXTURE(Pinned, "an allocation that has a free block at hand queries no event") {
  heap.stop_threads();
  for (uint64_t i = 0; i < 2 * StreamFences::kMostQueuedStores; ++i) stage(512, kMain);
  REQUIRE(gpu.live_events() > 0);
  const size_t queries = gpu.event_queries();
  heap.allocate(512);
  CHECK(gpu.event_queries() == queries);
}

TEST_CASE_FIXTURE(Pinned, "the thread starts at the first wait, and sleeps when nothing waits") {
  heap.free(heap.allocate(512));
  CHECK_FALSE(sleeps_of_thread());
  for (uint64_t i = 0; i < 2 * StreamFences::kMostQueuedStores; ++i) stage(512, kMain);
  gpu.run(kMain);
  CHECK(eventually([&] { return active() == 0; }));
  CHECK(eventually([&] {
    const long sleeps = sleeps_of_thread().value();
    return never([&] { return sleeps_of_thread() != sleeps; });
  }));
}

TEST_CASE_FIXTURE(Pinned, "idle memory above the limit goes back by itself, and no more") {
  std::vector<Address> blocks;
  for (int i = 0; i < 6; ++i) blocks.push_back(heap.allocate(4 * kMiB));
  heap.set_idle_limit(9 * kMiB);
  for (int i = 1; i < 6; ++i) heap.free(blocks[i]);
  CHECK(eventually([&] { return reserved() == 12 * kMiB; }));
  CHECK(never([&] { return gpu.attached_bytes() < 12 * kMiB; }));
  heap.empty_cache();
  CHECK(gpu.attached_bytes() == 4 * kMiB);
}

TEST_CASE_FIXTURE(Pinned, "trimming waits for the device before it unpins, and holds up nothing") {
  std::atomic<uint64_t> gate = 0;
  gpu.streams()->wait_word(kSide, address_of(&gate), 1);
  heap.free(heap.allocate(8 * kMiB));
  heap.set_idle_limit(4 * kMiB);
  CHECK_FALSE(eventually([&] { return reserved() == 0; }, 2 * IdleWatch::kLeastPatience));
  stage(4 * kMiB, kMain);
  CHECK(eventually([&] { return active() == 0; }));
  CHECK(reserved() == 8 * kMiB);
  gate = 1;
  CHECK(eventually([&] { return reserved() == 0; }));
  CHECK(gpu.detaches_beside_work() == 0);
}

TEST_CASE_FIXTURE(Pinned, "a block that a graph made or used lasts as long as the graph") {
  const Address earlier = heap.allocate(2 * kMiB);
  copy_from(earlier, kSide);
  begin(kGraph);
  const Address made = allocate_on(kSide, 2 * kMiB);
  heap.record_stream(earlier, {&gpu, kSide});
  heap.free(made);
  heap.free(earlier);
  heap.free(allocate_on(kMain, 2 * kMiB));
  heap.empty_cache();
  CHECK(reserved() == 6 * kMiB);
  end(kGraph);
  gpu.run(kSide);
  heap.empty_cache();
  CHECK(reserved() == 4 * kMiB);
  CHECK(active() == 4 * kMiB);

  word_at(made) = 7;
  gpu.launch(kThird, [&] { CHECK(word_at(made) == 7); });
  release(kGraph);
  CHECK(active() == 0);
  for (int i = 0; i < 2; ++i) word_at(heap.allocate(2 * kMiB)) = 8;
  heap.empty_cache();
  CHECK(reserved() == 4 * kMiB);
}

TEST_CASE_FIXTURE(Pinned, "a block that two graphs use waits for both") {
  const Address block = heap.allocate(512);
  for (const PoolId& graph : {kGraph, kOtherGraph}) {
    begin(graph);
    heap.record_stream(block, {&gpu, kSide});
    end(graph);
  }
  heap.free(block);
  release(kGraph);
  CHECK(active() == 512);
  release(kOtherGraph);
  CHECK(active() == 0);
  heap.set_idle_limit(0);
  CHECK(eventually([&] { return reserved() == 0; }));
}

TEST_CASE_FIXTURE(Pinned, "trimming waits for the end of a capture, or for its failure") {
  begin(kGraph);
  heap.free(allocate_on(kSide, 2 * kMiB));
  heap.free(allocate_on(kMain, 2 * kMiB));
  heap.set_idle_limit(0);
  CHECK_FALSE(eventually([&] { return reserved() < 4 * kMiB; }, 2 * IdleWatch::kLeastPatience));
  gpu.set_capturing(kSide, false);
  heap.free(heap.allocate(512));
  CHECK(eventually([&] { return reserved() == 0; }));
}

TEST_CASE_FIXTURE(Pinned, "nothing is trimmed while a capture has left its pool") {
  heap.free(heap.allocate(512));
  begin(kGraph);
  pools.end_route(kGraph);
  heap.empty_cache();
  CHECK(reserved() == 2 * kMiB);
  gpu.set_capturing(kSide, false);
  heap.empty_cache();
  CHECK(reserved() == 0);
}

TEST_CASE_FIXTURE(Pinned, "a block that a capture never copied is reused, in its pool alone") {
  begin(kGraph);
  const Address unused = allocate_on(kSide, 512);
  heap.free(unused);
  CHECK(allocate_on(kMain, 512) != unused);
  CHECK(allocate_on(kSide, 512) == unused);
  heap.free(unused);
  end(kGraph);
  begin(kOtherGraph);
  CHECK(allocate_on(kSide, 512) != unused);
  end(kOtherGraph);

  begin(kGraph);
  REQUIRE(allocate_on(kSide, 512) == unused);
  heap.record_stream(unused, {&gpu, kSide});
  heap.free(unused);
  CHECK_MESSAGE(allocate_on(kSide, 512) != unused, "a replay would copy other bytes");
  validate();
}

TEST_CASE_FIXTURE(Pinned, "the block of a graph that has gone is reused with no wait") {
  for (int round = 0; round < 4; ++round) {
    const Address block = heap.allocate(2 * kMiB);
    begin(kGraph);
    heap.record_stream(block, {&gpu, kSide});
    end(kGraph);
    heap.free(block);
    release(kGraph);
    gpu.destroy_graphs();
  }
  CHECK(reserved() == 2 * kMiB);
}

TEST_CASE_FIXTURE(Pinned,
                  "a stream that may be destroyed is fenced at the free, in a capture too") {
  const Address block = heap.allocate(512);
  gpu.launch(kThird);
  heap.record_stream(block, {&gpu, kThird, /*lasts=*/false});
  begin(kGraph);
  heap.free(block);
  gpu.run(kThird);
  gpu.destroy(kThird);
  end(kGraph);
  CHECK(eventually([&] { return active() == 0; }));
}

TEST_CASE_FIXTURE(Pinned, "a block that a foreign capture copied lasts as long as its graph") {
  const Address block = heap.allocate(512);
  gpu.set_capturing(kSide, true);
  heap.record_stream(block, {&gpu, kSide});
  gpu.set_capturing(kSide, false);
  heap.free(block);
  heap.empty_cache();
  CHECK(active() == 512);
  gpu.destroy_graphs();
  heap.empty_cache();
  CHECK(reserved() == 0);
}

TEST_CASE_FIXTURE(Pinned, "every page of a large extent is there before it is used") {
  const Range block{heap.allocate(41 * kMiB + 4096), 41 * kMiB + 4096};
  std::vector<unsigned char> present(block.size / ::getpagesize());
  REQUIRE(::mincore(pointer_at(block.start), block.size, present.data()) == 0);
  CHECK(std::ranges::count(present, 0) == 0);
}

TEST_CASE_FIXTURE(Pinned, "other threads allocate and free while an extent is being pinned") {
  heap.free(heap.allocate(512));
  bool served = false;
  gpu.before_attach = [&] {
    std::thread([&] { heap.free(heap.allocate(512)); }).join();
    served = true;
  };
  heap.allocate(8 * kMiB);
  CHECK(served);
}

TEST_CASE_FIXTURE(Pinned, "memory counts as reserved until it is unpinned") {
  heap.free(heap.allocate(8 * kMiB));
  size_t meanwhile = 0;
  gpu.before_detach = [&] { meanwhile = reserved(); };
  heap.empty_cache();
  CHECK(meanwhile == 8 * kMiB);
  CHECK(reserved() == 0);
}

TEST_CASE_FIXTURE(Pinned, "a pinning that fails is tried again with all that can be given up") {
  heap.free(heap.allocate(2 * kMiB));
  const Address busy = stage(4 * kMiB, kMain);
  gpu.fail(TestDriver::Call::kAttach);
  SUBCASE("a block that is about to be free will do") {
    CHECK(heap.allocate(4 * kMiB) == busy);
  }
  SUBCASE("or idle extents make room") {
    heap.allocate(8 * kMiB);
    CHECK(reserved() == 8 * kMiB);
  }
}

TEST_CASE_FIXTURE(Pinned, "more than the machine has is an error, and changes nothing") {
  heap.free(heap.allocate(512));
  for (const size_t bytes : {size_t{1} << 43, SIZE_MAX}) {
    CHECK_THROWS_AS(heap.allocate(bytes), OutOfPinnedMemory);
  }
  CHECK(reserved() == 2 * kMiB);
}

TEST_CASE_FIXTURE(Pinned, "a forked child sees pinned memory, and the parent keeps its pages") {
  const Address block = heap.allocate(512);
  std::fflush(nullptr);
  const pid_t child = ::fork();
  if (child == 0) ::_exit(static_cast<int>(word_at(block)++));
  ::waitpid(child, nullptr, 0);
  CHECK(word_at(block) == 1);
}

TEST_CASE_FIXTURE(Pinned, "threads stage copies while the heap grows and is trimmed") {
  std::jthread device([&](std::stop_token stop) {
    for (; !stop.stop_requested(); std::this_thread::sleep_for(std::chrono::microseconds(300))) {
      for (const StreamHandle stream : {kMain, kSide, kThird}) gpu.run(stream);
    }
  });
  std::vector<std::jthread> threads;
  for (const StreamHandle stream : {kMain, kSide, kThird}) {
    threads.emplace_back([this, stream] {
      std::mt19937 random(address_of(stream));
      for (int step = 0; step < 300; ++step) {
        stage(size_t{8} << random() % 19, stream);
        if (step % 100 == 0) heap.empty_cache();
      }
    });
  }
  threads.clear();
  CHECK(eventually([&] { return active() == 0; }));
  heap.empty_cache();
  CHECK(reserved() == 0);
}
