// cuBLAS workspaces, under a table that behaves as PyTorch's does.
#include "cublas/workspaces.h"

#include <random>
#include <thread>

#include "heap/checkpoint.h"
#include "heap_fixture.h"

using namespace ipcrc;

namespace {

using Thread = Workspaces::Thread;
constexpr size_t kBytes = 8 * kMiB;
constexpr PoolId kGraph{1, 0}, kOtherGraph{2, 0};
constexpr Thread kMe = 1, kOther = 2;

struct Blas : HeapFixture, Workspaces::Client {
  using Key = std::pair<Thread, StreamHandle>;
  using Table = std::map<Key, Workspaces::View>;

  explicit Blas(size_t total = 64 * kGiB) : HeapFixture(total) {
    on_reclaim = [this](bool urgent) {
      workspaces.make_room(heap, caller.first, caller.second, urgent);
    };
  }

  using HeapFixture::allocate;
  Address allocate(Heap&, size_t size, StreamHandle stream, Placement placement,
                   const Region& region) override {
    return ipcrc::allocate(runtime, heap, size, stream, placement, region);
  }
  void free(Address address) noexcept override { CHECK(Heap::free(address).size > 0); }
  void filter_entries(const std::function<bool(Workspaces::Entry)>& stays) override {
    std::lock_guard lock(mutex);
    std::erase_if(table, [&](const auto& entry) { return !stays(entry.second.entry); });
  }

  Address look_up(Thread thread, StreamHandle stream, bool stream_lasts = true) {
    caller = {thread, stream};
    workspaces.before_look_up(heap, thread, stream, heap.private_pools().graph_of(stream));
    std::unique_lock lock(mutex);
    if (const auto hit = table.find(caller); hit != table.end()) return hit->second.range.start;
    lock.unlock();
    const Workspaces::View taken = workspaces.take({heap, thread, stream, bytes, stream_lasts});
    lock.lock();
    return (table[caller] = taken).range.start;
  }
  // Its kernels write the workspace and read it back, and another stream's may run in between.
  void launch_product(StreamHandle stream, Address workspace) {
    const uint64_t number = ++products;
    driver.launch(stream, [=, this] {
      REQUIRE(driver.can_access(workspace));
      word_at(workspace) = number;
      if (meanwhile) std::exchange(meanwhile, nullptr)();
      CHECK(word_at(workspace) == number);
    });
  }
  Address multiply(Thread thread, StreamHandle stream) {
    const Address workspace = look_up(thread, stream);
    launch_product(stream, workspace);
    return workspace;
  }
  void pytorch_clear(Thread by) {
    std::lock_guard lock(mutex);
    for (const auto& [key, view] : std::exchange(table, {})) workspaces.erased(view.entry, by);
  }
  void empty_cache(Thread by) {
    workspaces.empty_cache(heap, by);
    heap.release_free_extents();
  }
  void end(PoolId graph, StreamHandle stream) {
    end_capture(graph, stream);
    workspaces.follow_graphs(heap);
  }
  Address capture(PoolId graph, Thread thread = kMe) {
    begin_capture(graph, kSide);
    const Address workspace = look_up(thread, kSide);
    end(graph, kSide);
    return workspace;
  }
  void release(PoolId graph) {
    heap.private_pools().release(graph);
    workspaces.follow_graphs(heap);
  }

  Workspaces workspaces{*this};
  std::mutex mutex;
  size_t bytes = kBytes;
  Table table;
  static inline thread_local Key caller;
  uint64_t products = 0;
  std::function<void()> meanwhile;
};

}  // namespace

TEST_CASE_FIXTURE(Blas, "one workspace serves a thread that goes through idle streams") {
  for (uintptr_t number = 0; number < 96; ++number) {
    multiply(kMe, stream_number(number % 32));
    driver.run(stream_number(number % 32));
  }
  CHECK(reserved() == kBytes);
  CHECK(workspaces.list().size() == 1);
}

TEST_CASE_FIXTURE(Blas, "a workspace passes to another stream only once its last one has passed") {
  const Address first = multiply(kMe, kMain);
  CHECK(multiply(kMe, kSide) != first);
  CHECK_MESSAGE(driver.queued_commands(kSide) == 1, "a stream was made to wait");
  CHECK(allocated() == kBytes);
  driver.run(kMain);
  driver.launch(kMain);
  CHECK(multiply(kOther, kThird) == first);
  CHECK(driver.live_events() == 0);
}

TEST_CASE_FIXTURE(Blas, "a thread that is one stream ahead of the device makes no event") {
  const auto step = [&](uintptr_t number) {
    multiply(kMe, stream_number(number % 32));
    driver.run(stream_number((number + 31) % 32));
  };
  for (uintptr_t number = 0; number < 4; ++number) step(number);
  const size_t queries = driver.event_queries();
  for (uintptr_t number = 4; number < 96; ++number) step(number);
  CHECK(driver.event_queries() == queries);
  CHECK(driver.live_events() == 0);
  CHECK(reserved() == 2 * kBytes);
}

TEST_CASE_FIXTURE(Blas, "threads that go in step over streams that lag need few workspaces") {
  std::map<Address, uint64_t> last_product;
  std::optional<std::jthread> device([&](std::stop_token stop) {
    while (!stop.stop_requested()) {
      std::this_thread::sleep_for(std::chrono::milliseconds(5));
      for (uintptr_t number = 32; number-- > 0;) driver.run(stream_number(number));
    }
  });
  for (uintptr_t number = 0; number < 64; ++number) {
    for (Thread thread = 1; thread <= 8; ++thread) {
      const StreamHandle stream = stream_number(number % 32);
      const Address workspace = look_up(thread, stream);
      const uint64_t before = std::exchange(last_product[workspace], ++products);
      driver.launch(stream, [=, after = products] {
        CHECK_MESSAGE(std::exchange(word_at(workspace), after) == before,
                      "its uses are out of order");
      });
    }
  }
  device.reset();
  CHECK(last_product.size() <= 8 + Workspaces::kMostBusySpares);
  for (uintptr_t number = 32; number-- > 0;) driver.run(stream_number(number));
  for (Thread thread = 2; thread <= 8; ++thread) workspaces.thread_ended(thread);
  empty_cache(kMe);
  CHECK(driver.created_bytes() == 0);
  CHECK(driver.live_events() == 0);
}

TEST_CASE_FIXTURE(Blas,
                  "streams that stand still hold up no other stream, and no thread for long") {
  for (uintptr_t number = 1; number <= Workspaces::kMostBusySpares + 4; ++number) {
    multiply(kMe, stream_number(number));
  }
  multiply(kMe, kMain);
  CHECK(driver.run(kMain));
}

TEST_CASE_FIXTURE(Blas, "a thread does not hoard the spares that it finds") {
  for (uintptr_t number = 0; number < 8; ++number) multiply(kOther, stream_number(number));
  for (uintptr_t number = 0; number < 8; ++number) multiply(kMe, stream_number(number));
  CHECK(allocated() == 2 * kBytes);
}

TEST_CASE_FIXTURE(Blas, "a thread that keeps coming back to a few streams stops missing") {
  const auto round = [&] {
    for (const StreamHandle stream : {kMain, kSide, kThird}) look_up(kMe, stream);
    return table.rbegin()->second.entry;
  };
  round();
  const Workspaces::Entry settled = round();
  CHECK(round() == settled);
  CHECK(table.size() == 3);
}

TEST_CASE_FIXTURE(Blas, "a thread that goes round PyTorch's whole pool stops missing in the end") {
  bytes = 2 * Workspaces::kMostKept / 32;
  const auto round = [&](Thread thread = kMe) {
    for (uintptr_t number = 1; number <= 32; ++number) look_up(thread, stream_number(number));
    return table.at(caller).entry;
  };
  while (round() < Workspaces::kManyMisses - 32) REQUIRE(allocated() == bytes);
  for (int rounds = 0; rounds < 3; ++rounds) round();
  const Workspaces::Entry settled = round();
  CHECK(round() == settled);
  SUBCASE("it gives them up before the heap grows") {
    allocate(kGiB, caller.second);
    CHECK(allocated() == kGiB + bytes);
  }
  SUBCASE("the limit is for all threads together") {
    while (round(kOther) < settled + 2 * Workspaces::kManyMisses) {
      REQUIRE(allocated() == 2 * Workspaces::kMostKept + bytes);
    }
  }
}

TEST_CASE_FIXTURE(Blas, "what threads keep for streams that they come back to is bounded") {
  for (Thread thread = 1; thread <= 16; ++thread) {
    for (uintptr_t number = 0; number < 24; ++number) look_up(thread, stream_number(number % 8));
  }
  CHECK(allocated() <= Workspaces::kMostKept + 16 * kBytes);
}

TEST_CASE_FIXTURE(Blas, "the streams that a thread has left make way for those that it uses now") {
  const auto round = [&](uintptr_t first) {
    for (uintptr_t number = first; number < first + 4; ++number)
      look_up(kMe, stream_number(number));
    return table.rbegin()->second.entry;
  };
  for (uintptr_t first = 0; first < 2 * Workspaces::kMostKept / kBytes; first += 4) {
    round(first);
    const Workspaces::Entry settled = round(first);
    CHECK(round(first) == settled);
    CHECK(allocated() <= Workspaces::kMostKept + kBytes);
  }
}

TEST_CASE_FIXTURE(Blas, "before the heap grows a thread gives up its own, for other streams") {
  const Address theirs = look_up(kOther, kSide);
  look_up(kMe, kSide);
  SUBCASE("they go back to the driver") {
    caller = {kMe, kMain};
    allocate(2 * kMiB, kMain);
    CHECK(driver.created_bytes() == kBytes + 2 * kMiB);
  }
  SUBCASE("not while a kernel uses them") {
    multiply(kMe, kSide);
    caller = {kMe, kMain};
    allocate(2 * kMiB, kMain);
    CHECK(allocated() == kBytes + 2 * kMiB);
    CHECK_FALSE(driver.queued_commands(kSide) == 0);
    driver.run(kSide);
  }
  SUBCASE("not the one that it has just looked up") {
    allocate(2 * kMiB, kSide);
    CHECK(table.size() == 2);
  }
  CHECK(table.at({kOther, kSide}).range.start == theirs);
  validate();
}

TEST_CASE("a full device gives up busy workspaces before it fails, and a failed take leaves none") {
  Blas blas(2 * kBytes);
  blas.multiply(kMe, kSide);
  Blas::caller = {kMe, kMain};
  blas.allocate(2 * kBytes, kMain);
  CHECK_THROWS_AS(blas.look_up(kMe, kMain), OutOfMemory);
  CHECK(blas.workspaces.list().empty());
}

TEST_CASE_FIXTURE(Blas, "a stream that may have been destroyed is not asked how far it is") {
  const Address first = look_up(kMe, kSide, /*stream_lasts=*/false);
  CHECK(look_up(kMe, kMain) != first);
  empty_cache(kMe);
  CHECK(reserved() == 0);
}

TEST_CASE_FIXTURE(Blas, "a cleared workspace counts as free, and waits for its own thread") {
  const Address about_to_be_used = look_up(kOther, kMain);
  SUBCASE("our clear") {
    workspaces.clear(kMe);
  }
  SUBCASE("PyTorch's") {
    pytorch_clear(kMe);
  }
  CHECK(allocated() == 0);
  CHECK(workspaces.list().empty());
  CHECK(look_up(kMe, kMain) != about_to_be_used);
  empty_cache(kMe);
  launch_product(kMain, about_to_be_used);
  driver.run(kMain);

  const Workspaces::Entry stale = workspaces.awaiting_threads().at(0).entry;
  CHECK(look_up(kOther, kMain) == about_to_be_used);
  workspaces.clear(kMe);
  workspaces.confirm(stale);
  empty_cache(kMe);
  CHECK(reserved() == kBytes);
  workspaces.confirm(workspaces.awaiting_threads().at(0).entry);
  empty_cache(kMe);
  CHECK(reserved() == 0);
}

TEST_CASE_FIXTURE(Blas,
                  "a thread's end gives up its workspaces, and empty_cache only the caller's") {
  multiply(kOther, kMain);
  empty_cache(kMe);
  CHECK(allocated() == kBytes);
  workspaces.thread_ended(kOther);
  CHECK(table.empty());
  CHECK(allocated() == 0);
  empty_cache(kMe);
  CHECK(reserved() == 0);
}

TEST_CASE_FIXTURE(Blas, "a graph has a workspace of its own, in its pool, for exactly its life") {
  const Address eager = look_up(kOther, kSide);
  const Address first = capture(kGraph, kOther), second = capture(kOtherGraph, kOther);
  CHECK(Heap::view(first)->pool == kGraph);
  CHECK(Heap::view(second)->pool == kOtherGraph);
  CHECK(look_up(kOther, kSide) == eager);
  CHECK_MESSAGE(capture(kGraph) == first, "a sibling took another");
  release(kGraph);
  workspaces.thread_ended(kOther);
  workspaces.clear(kMe);
  pytorch_clear(kMe);
  empty_cache(kMe);
  CHECK(allocated() == 2 * kBytes);
  release(kGraph);
  CHECK(workspaces.list().size() == 1);
  CHECK(allocated() == kBytes);
}

TEST_CASE_FIXTURE(Blas, "during a capture") {
  const Address beside = multiply(kOther, kThird);
  multiply(kMe, kSide);
  begin_capture(kGraph, kSide);
  const Address captured = look_up(kMe, kSide);
  CHECK(Heap::view(captured)->pool == kGraph);
  CHECK(look_up(kOther, kThird) == beside);
  CHECK_MESSAGE(look_up(kOther, kSide) != captured, "two threads share one");
  pytorch_clear(kOther);
  CHECK(look_up(kMe, kSide) == captured);
  // None of these may queue anything on the capturing stream, or wait.
  workspaces.thread_ended(kMe);
  look_up(kOther, kMain);
  allocate(64 * kMiB, kMain);
  empty_cache(kOther);
  end(kGraph, kSide);
  CHECK(table.empty());
  CHECK(Heap::view(captured).has_value());
}

TEST_CASE_FIXTURE(Blas, "a stream that multiplies and then joins a capture gets the graph's") {
  begin_capture(kGraph, kSide);
  CHECK(Heap::view(look_up(kMe, kThird))->pool == kDefaultPool);
  driver.join_capture(kThird, kSide);
  CHECK(Heap::view(look_up(kMe, kThird))->pool == kGraph);
}

TEST_CASE_FIXTURE(Blas, "a graph that has left its pool still gets a workspace in it") {
  look_up(kMe, kSide);
  begin_capture(kGraph, kSide);
  heap.private_pools().end_route(kGraph);
  workspaces.follow_graphs(heap);
  const Address captured = look_up(kMe, kSide);
  CHECK(Heap::view(captured)->pool == kGraph);
  heap.private_pools().begin_route(kGraph, [](StreamHandle) { return true; }, kSide);
  end(kGraph, kSide);
  empty_cache(kMe);
  CHECK(driver.can_access(captured));
  CHECK_FALSE(Heap::is_recycled(captured));
}

TEST_CASE_FIXTURE(Blas, "a foreign capture's workspace lasts as long as its graph") {
  const Address eager = look_up(kMe, kSide);
  driver.set_capturing(kSide, true);
  const Address captured = look_up(kMe, kSide);
  CHECK(captured != eager);
  driver.set_capturing(kSide, false);
  CHECK(look_up(kMe, kSide) == eager);
  workspaces.thread_ended(kMe);
  empty_cache(kOther);
  CHECK(allocated() == kBytes);
  CHECK(driver.can_access(captured));
  driver.destroy_graphs();
  empty_cache(kOther);
  CHECK(reserved() == 0);
}

TEST_CASE_FIXTURE(Blas, "a failed capture's workspace is freed") {
  begin_capture(kGraph, kSide);
  look_up(kMe, kSide);
  driver.set_capturing(kSide, false);
  empty_cache(kMe);
  CHECK(table.empty());
  CHECK(reserved() == 0);
}

TEST_CASE_FIXTURE(Blas, "cudagraph trees see no workspace, and a MemPool gets none") {
  capture(kGraph);
  workspaces.free_into_pool(heap, kGraph);
  CHECK(Checkpoint::live_now(heap, kGraph).empty());
  heap.private_pools().begin_route(kGraph, [](StreamHandle) { return true; }, kMain);
  CHECK(Heap::view(look_up(kMe, kMain))->pool == kDefaultPool);
}

TEST_CASE("whatever threads do between a look-up and a launch, no product is disturbed") {
  for (unsigned seed = 0; seed < 20; ++seed) {
    CAPTURE(seed);
    Blas blas;
    std::mt19937 random(seed);
    std::map<Thread, std::pair<StreamHandle, Address>> looked_up;
    for (int step = 0; step < 300; ++step) {
      const Thread thread = 1 + random() % 4;
      const StreamHandle stream = stream_number(random() % 4);
      const unsigned action = random() % 16;
      if (action < 3) {
        blas.meanwhile = [&] { blas.driver.run(stream_number((address_of(stream) + 1) % 4)); };
        blas.driver.run(stream);
        blas.meanwhile = nullptr;
      } else if (const auto ready = looked_up.extract(thread)) {
        const auto [on, workspace] = ready.mapped();
        for (const auto& [other, theirs] : looked_up) REQUIRE(theirs.second != workspace);
        Blas::caller = {thread, on};
        if (action < 6) blas.allocate(2 * kMiB, on);
        blas.launch_product(on, workspace);
      } else if (action == 3) {
        blas.workspaces.clear(thread);
      } else if (action == 4) {
        blas.empty_cache(thread);
      } else if (action == 5) {
        blas.workspaces.thread_ended(thread);
      } else {
        looked_up[thread] = {stream, blas.look_up(thread, stream)};
      }
    }
    for (Thread thread = 1; thread <= 4; ++thread) blas.workspaces.thread_ended(thread);
    blas.empty_cache(kMe);
    CHECK(blas.reserved() == blas.allocated());
    CHECK(blas.driver.live_events() == 0);
  }
}

TEST_CASE_FIXTURE(Blas, "real threads take, clear and end at once") {
  std::vector<std::jthread> threads;
  for (Thread thread = 1; thread <= 4; ++thread) {
    threads.emplace_back([this, thread] {
      for (uintptr_t step = 0; step < 200; ++step) {
        volatile uint64_t& word = word_at(look_up(thread, stream_number(step % 20)));
        word = thread;
        std::this_thread::yield();
        CHECK(word == thread);
        if (step % 7 == 0) workspaces.clear(thread);
        if (step % 31 == 0) empty_cache(thread);
      }
      workspaces.thread_ended(thread);
    });
  }
  threads.clear();
  empty_cache(kMe);
  CHECK(reserved() == 0);
}
