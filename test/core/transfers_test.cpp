// Idle extents that go from one stream to another.
#include <random>

#include "heap/snapshot.h"
#include "heap_fixture.h"

using namespace ipcrc;

namespace {

const StreamHandle kFourth = stream_number(48);
constexpr size_t kSize = 16 * kMiB;

struct Server : HeapFixture {
  explicit Server(ExtentPolicy policy = {.time_per_transfer = 0, .between_early_polls = {}})
      : HeapFixture(64 * kGiB, policy) {
    for (StreamHandle stream : {kSide, kThird, kFourth}) progress.follow({&driver, stream});
  }

  Address freed_on(StreamHandle stream, size_t size = kSize) {
    const Address block = allocate(size, stream);
    Heap::free(block);
    return block;
  }
  // One stream wants what another has freed. No free extent is left, and no stream is busy.
  void offer_an_extent(bool lags) {
    if (lags) driver.launch(kSide);
    freed_on(kSide);
    allocate(kSize, kFourth);
    if (lags) allocate(kSize, kSide);
    driver.run(kSide);
  }
  // As torch.cuda.synchronize() does.
  void synchronize() {
    heap.stamp_before_wait();
    const Epoch ended = progress.end_epoch();
    driver.streams()->synchronize();
    progress.note_synchronized(driver, ended);
  }
};

}  // namespace

TEST_CASE_FIXTURE(Server, "an idle extent serves another stream at the same address") {
  const Address block = freed_on(kSide);
  CHECK(allocate(kSize, kThird) == block);
  CHECK(Heap::view(block)->stream == kThird);
  CHECK(snapshot(heap).at(0).stream == kThird);
  CHECK(driver.maps == 1);
  CHECK(Heap::free(block).size == kSize);
  CHECK(allocate(kSize, kSide) == block);
  CHECK(heap.statistics().read()(Gauge::kReservedBytes).peak == kSize);
  validate();
}

TEST_CASE_FIXTURE(Server, "an extent is not taken from under a kernel of any other stream") {
  const Address block = allocate(kSize, kSide);
  StreamHandle reader = kSide;
  SUBCASE("its own") {}
  SUBCASE("one that has never allocated") {
    reader = kFourth;
  }
  SUBCASE("the default stream") {
    reader = kMain;
  }
  driver.launch(reader);
  Heap::free(block);
  CHECK(allocate(kSize, kThird) != block);
  CHECK_FALSE_MESSAGE(driver.streams()->state(reader) == Streams::State::kIdle, "it waited");
  driver.run(reader);
  CHECK(allocate(kSize, kThird) == block);
}

TEST_CASE_FIXTURE(Server, "a stream that is never idle lets go of what it has passed") {
  const Address kept = allocate(kSize, kSide), block = allocate(kSize, kSide);
  driver.launch(kSide);
  Heap::free(block);
  CHECK(allocate(kSize, kThird) != block);
  driver.run(kSide);
  driver.launch(kSide);
  Heap::free(kept);
  CHECK(allocate(kSize, kThird) == block);
  CHECK(allocate(kSize, kThird) != kept);
}

TEST_CASE("after a lag, a busy stream does not hold back what was freed before its work began") {
  ExtentPolicy policy{.time_per_transfer = 0, .between_early_polls = {}};
  bool lags = true, passes = false;
  SUBCASE("soon after") {
    passes = true;
  }
  SUBCASE("but it does if that was long ago") {
    policy.early_polls_for = -std::chrono::seconds(1);
  }
  SUBCASE("or if none has lagged") {
    lags = false;
  }
  Server server(policy);
  const Address block = server.allocate(kSize, kSide), own = server.allocate(kSize, kThird);
  server.offer_an_extent(lags);
  Heap::free(own);
  Heap::free(block);
  for (int n = 0; n <= EarlyPolls::kAllocationsBeforeAPoll; ++n)
    REQUIRE(server.freed_on(kThird) == own);
  server.driver.launch(kThird);
  CHECK((server.allocate(kSize, kFourth) == block) == passes);
}

TEST_CASE("an early poll leaves a temporary to a launch that follows other allocations") {
  for (const StreamHandle launcher : {kSide, kThird}) {
    // The poll comes before the free, and then at each of the allocations after it.
    for (int before = 0; before <= EarlyPolls::kAllocationsBeforeAPoll; ++before) {
      Server server;
      const Address temporary = server.allocate(kSize, kSide);
      server.allocate(kSize, kSide);
      const Address output = server.allocate(2 * kSize, launcher);
      server.offer_an_extent(/*lags=*/true);
      Heap::free(output);
      const auto make_outputs = [&](int count) {
        while (count-- > 0) REQUIRE(server.freed_on(launcher, 2 * kSize) == output);
      };
      make_outputs(before);
      Heap::free(temporary);
      make_outputs(EarlyPolls::kAllocationsBeforeAPoll);
      server.driver.launch(launcher);
      CHECK(server.allocate(kSize, kFourth) != temporary);
    }
  }
}

TEST_CASE_FIXTURE(Server, "a thread in a context of the program's makes no early poll") {
  const Address own = allocate(16 * kSize, kThird);
  offer_an_extent(/*lags=*/true);
  Heap::free(own);
  driver.has_other_context = true;
  driver.after_state = [] { FAIL_CHECK("it asked a stream"); };
  for (int n = 0; n <= EarlyPolls::kAllocationsBeforeAPoll; ++n) allocate(kSize, kThird);
  driver.after_state = nullptr;
}

TEST_CASE_FIXTURE(Server, "nothing is queued on the default stream to follow it") {
  driver.launch(kMain);
  freed_on(kSide);
  allocate(kSize, kThird);
  CHECK(driver.live_events() == 0);
}

TEST_CASE_FIXTURE(Server, "a stream of a peer device counts too") {
  TestDriver peer(kGiB, 1, 2);
  driver.add_peer(peer);
  peer.launch(kMain);
  const Address block = freed_on(kSide);
  synchronize();
  CHECK(allocate(kSize, kThird) != block);
  peer.run(kMain);
  CHECK(allocate(kSize, kThird) == block);
}

TEST_CASE_FIXTURE(Server, "beside streams or captures of the program's, only its waits count") {
  const StreamHandle unknown = stream_number(64);
  const Address block = freed_on(kSide);
  SUBCASE("a stream that PyTorch has wrapped") {
    progress.note_use({&driver, unknown});
  }
  SUBCASE("one that has allocated") {
    allocate(1, unknown);
  }
  SUBCASE("a foreign capture") {
    driver.set_capturing(kFourth, true);
    CHECK(allocate(kSize, kThird) != block);
    driver.set_capturing(kFourth, false);
  }
  // From now on a question about any of them throws.
  for (StreamHandle stream : {unknown, kSide, kFourth}) driver.destroy(stream);
  CHECK(allocate(kSize, kThird) != block);
  synchronize();
  CHECK(allocate(kSize, kThird) == block);
}

TEST_CASE_FIXTURE(Server, "once the program works in a context of its own, only its waits count") {
  const Address block = allocate(kSize, kSide);
  const auto in_other_context = [this](auto action) {
    driver.has_other_context = true;
    action();
    driver.has_other_context = false;
  };
  SUBCASE("it frees there, and that context's default stream may still read") {
    in_other_context([&] { Heap::free(block); });
  }
  SUBCASE("it allocates there") {
    Heap::free(block);
    in_other_context([&] { CHECK(allocate(kSize, kMain) != block); });
  }
  SUBCASE("a stream of PyTorch's is made there, and ends with that context") {
    in_other_context([&] { progress.follow({&driver, stream_number(64)}); });
    driver.destroy(stream_number(64));
    Heap::free(block);
  }
  CHECK(allocate(kSize, kThird) != block);
  synchronize();
  CHECK(allocate(kSize, kThird) == block);
}

TEST_CASE_FIXTURE(Server, "a wait for the device says nothing of a later free") {
  progress.note_use({&driver, stream_number(64)});
  const Address block = allocate(kSize, kSide);
  const Epoch ended = progress.end_epoch();
  Heap::free(block);
  progress.note_synchronized(driver, ended);
  CHECK(allocate(kSize, kThird) != block);
}

TEST_CASE_FIXTURE(HeapFixture, "nothing is polled unless streams are followed") {
  TestDriver peer(kGiB, 1, 2);
  driver.add_peer(peer);
  progress.poll({&peer, kMain});
  progress.note_synchronized(driver, progress.end_epoch());
  CHECK(progress.passed_for({&driver, kSide}) == 0);
}

TEST_CASE_FIXTURE(Server, "a temporary stays for the launch that follows its free") {
  const Address block = allocate(kSize, kSide);
  const auto on_another_thread = [this] {
    Address found = 0;
    std::jthread([&] {
      // As the end of a MemPool does.
      heap.release_free_extents({1, 0});
      synchronize();
      found = allocate(kSize, kThird);
    }).join();
    return found;
  };
  Heap::free(block);
  allocate(1, kSide);
  CHECK(on_another_thread() != block);
  driver.launch(kSide);
  CHECK(allocate(kSize, kThird) != block);
  CHECK(on_another_thread() == block);
}

TEST_CASE_FIXTURE(Server, "a temporary stays for its launch, whatever its stream allocates first") {
  const Address temporary = allocate(kSize, kSide);
  allocate(kSize, kSide);
  const Address output = allocate(2 * kSize, kSide);
  const Address offered = allocate(4 * kSize, kThird);
  offer_an_extent(/*lags=*/true);
  const auto make_outputs = [&](int count) {
    while (count-- > 0) REQUIRE(freed_on(kSide, 2 * kSize) == output);
  };
  Heap::free(output);
  SUBCASE("a block that a transfer serves") {
    Heap::free(offered);
    synchronize();
    Heap::free(temporary);
    REQUIRE(allocate(4 * kSize, kSide) == offered);
  }
  SUBCASE("many from its cache") {
    Heap::free(temporary);
    make_outputs(100);
  }
  SUBCASE("many for another thread") {
    Heap::free(temporary);
    std::jthread(make_outputs, 100).join();
  }
  SUBCASE("many, after another stream has used the temporary") {
    Heap::record_stream(temporary, {&driver, kThird});
    Heap::free(temporary);
    driver.run(kThird);
    make_outputs(100);
  }
  allocate(2 * kSize, kSide);
  driver.launch(kSide);
  CHECK(allocate(kSize, kFourth) != temporary);
}

TEST_CASE_FIXTURE(Server, "another thread takes no temporary while its own is about to launch") {
  const Address temporary = allocate(kSize, kSide);
  allocate(kSize, kSide);
  const Address output = allocate(2 * kSize, kSide), cached = allocate(kSize, kThird);
  std::vector<Address> others;
  for (int n = 0; n < 100; ++n) others.push_back(allocate(2 * kMiB, kSide));
  offer_an_extent(/*lags=*/true);
  SUBCASE("and has made its output") {
    Heap::free(output);
    Heap::free(temporary);
    REQUIRE(allocate(2 * kSize, kSide) == output);
  }
  SUBCASE("and has allocated on another stream") {
    Heap::free(cached);
    Heap::free(temporary);
    REQUIRE(allocate(kSize, kThird) == cached);
  }
  SUBCASE("and has freed many more") {
    Heap::free(temporary);
    std::ranges::for_each(others, [](Address other) { Heap::free(other); });
  }
  SUBCASE("and has given it to another stream before") {
    Heap::record_stream(temporary, {&driver, kThird});
    Heap::free(temporary);
    driver.run(kThird);
  }
  std::jthread([&] {
    synchronize();
    CHECK(allocate(kSize, kFourth) != temporary);
  }).join();
}

TEST_CASE_FIXTURE(Server, "a stream that is always at work lets go of an old free") {
  const Address block = allocate(kSize, kSide);
  allocate(kSize, kSide);
  const Address output = allocate(2 * kSize, kSide);
  Heap::free(output);
  Heap::free(block);
  for (const Time end = Clock::now() + std::chrono::milliseconds(1400); Clock::now() < end;) {
    REQUIRE(freed_on(kSide, 2 * kSize) == output);
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
  std::jthread([&] { CHECK(allocate(kSize, kThird) == block); }).join();
}

TEST_CASE_FIXTURE(Server, "a free that was waited for keeps its stamp through any later work") {
  const Range early{allocate(kSize, kSide), kSize}, later{allocate(kSize, kSide), kSize};
  RecentFrees frees(&progress);
  const auto work_on = [&](Range block) {
    frees.add(block);
    frees.note_allocation();
    frees.stamp_finished(kLastEpoch);
  };
  for (const Range block : {later, later, early}) work_on(block);
  frees.join_stamped();
  const Epoch waited_for = progress.end_epoch();
  for (int n = 0; n < 100; ++n) work_on(later);
  CHECK(frees.last_use(early) <= waited_for);
  CHECK(frees.last_use(later) > waited_for);
}

TEST_CASE_FIXTURE(Server, "a transfer keeps the stamp that its taker has yet to pass") {
  const Address first = allocate(kSize, kSide), second = allocate(kSize, kSide);
  allocate(kSize, kSide);
  const Address output = allocate(4 * kSize, kSide);
  for (const Address block : {first, second, output}) Heap::free(block);
  REQUIRE(allocate(4 * kSize, kSide) == output);
  progress.poll({&driver, kThird});
  driver.launch(kThird);
  REQUIRE(allocate(2 * kSize, kThird) == first);
  // A transfer can bring more than its request uses, and no free then stamps the rest.
  CHECK(PoolArena::containing(first)->last_use({first, 2 * kSize}) >
        progress.passed_for({&driver, kFourth}));
}

TEST_CASE_FIXTURE(Server, "a block that a graph may use stays when its neighbour is freed") {
  const size_t size = 5 * kMiB / 4;
  const Address block = allocate(size, kSide);
  begin_capture({1, 0}, kFourth);
  end_capture({1, 0}, kFourth);
  const Address neighbour = allocate(size, kSide);
  Heap::free(block);
  Heap::free(neighbour);
  synchronize();
  CHECK(allocate(size, kThird) != block);
}

TEST_CASE_FIXTURE(Server, "a block that a graph may use stays when its extent has moved") {
  const Address first = allocate(kSize, kSide);
  allocate(kSize, kSide);
  const Address second = allocate(2 * kSize, kSide);
  allocate(kSize, kSide);
  begin_capture({1, 0}, kFourth);
  end_capture({1, 0}, kFourth);
  Heap::free(first);
  Heap::free(second);
  // Both move, and nothing reuses the second half of `first`.
  freed_on(kSide, 2 * kSize + kSize / 2);
  synchronize();
  allocate(2 * kSize, kThird);
  REQUIRE(reserved() == 5 * kSize);
  allocate(kSize, kThird);
  CHECK(reserved() == 6 * kSize);
}

TEST_CASE_FIXTURE(Server, "an extent that has moved is not idle while its old address is read") {
  const Address first = allocate(kSize, kSide);
  allocate(kSize, kSide);
  const Address second = allocate(2 * kSize, kSide);
  allocate(kSize, kSide);
  synchronize();
  driver.launch(kFourth);
  Heap::free(first);
  Heap::free(second);
  // Both move, and the block lies only in the larger one and the start of the other.
  freed_on(kSide, 2 * kSize + 8 * kMiB);
  REQUIRE(reserved() == 5 * kSize);
  allocate(kSize, kThird);
  CHECK(reserved() == 6 * kSize);
}

TEST_CASE_FIXTURE(Server, "the extents of several streams join into one block, and grow in place") {
  const Address whole = allocate(kSize, kSide);
  for (const Address more : {allocate(kSize, kSide), allocate(kSize, kSide), whole})
    Heap::free(more);
  for (const Address part : {allocate(kSize, kThird), allocate(kSize, kFourth)}) Heap::free(part);
  CHECK(allocate(4 * kSize, kMain) == whole);
  CHECK(reserved() == 4 * kSize);
  CHECK(driver.maps == 4);
  validate();
}

TEST_CASE_FIXTURE(Server, "scattered extents of other streams move together") {
  for (const Address block : {allocate(kSize, kSide), allocate(kSize, kThird)}) Heap::free(block);
  word_at(allocate(2 * kSize, kFourth) + 2 * kSize - 8) = 1;
  CHECK(reserved() == 2 * kSize);
  validate();
}

TEST_CASE_FIXTURE(Server, "emptying the cache gives the addresses back to their first pool") {
  const Address block = freed_on(kSide);
  freed_on(kThird);
  heap.release_free_extents();
  CHECK(driver.mapped_bytes() == 0);
  CHECK(allocate(2 * kSize, kSide) == block);
  validate();
}

TEST_CASE_FIXTURE(Server, "nothing passes where something else may count on it") {
  const Address block = allocate(kSize, kSide);
  const Region other{};
  const Region* region = &kDefaultRegion;
  SUBCASE("to another region") {
    region = &other;
  }
  SUBCASE("after a trace tracker was attached") {
    journal.note_tracker();
  }
  SUBCASE("what was freed during a capture") {
    begin_capture({1, 0}, kFourth);
    Heap::free(block);
    end_capture({1, 0}, kFourth);
  }
  SUBCASE("what was live during a capture") {
    begin_capture({1, 0}, kFourth);
    end_capture({1, 0}, kFourth);
  }
  SUBCASE("what was freed in one, after another stream has used it") {
    Heap::record_stream(block, {&driver, kFourth});
    begin_capture({1, 0}, kFourth);
    Heap::free(block);
    end_capture({1, 0}, kFourth);
    heap.wait_for_streams();
  }
  SUBCASE("what was in limbo during one, where its own process may have opened it") {
    Heap::set_slot(block, 1);
    Heap::free(block);
    begin_capture({1, 0}, kFourth);
    end_capture({1, 0}, kFourth);
    Heap::end_limbo(block);
  }
  SUBCASE("what was freed during a foreign capture") {
    driver.set_capturing(kFourth, true);
    allocate(kSize, kFourth);
    Heap::free(block);
    driver.set_capturing(kFourth, false);
  }
  Heap::free(block);
  synchronize();
  CHECK(ipcrc::allocate(runtime, heap, kSize, kThird, Placement::kAnywhere, *region) != block);
}

TEST_CASE_FIXTURE(Server,
                  "memory that a graph may have used passes once its stream has reused it") {
  const Address block = allocate(kSize, kSide);
  begin_capture({1, 0}, kFourth);
  end_capture({1, 0}, kFourth);
  Heap::free(block);
  REQUIRE(freed_on(kSide) == block);
  CHECK(allocate(kSize, kThird) == block);
}

TEST_CASE("streams that would spend their time on transfers get memory of their own") {
  Server server({.time_per_transfer = 1'000'000'000});
  for (int turn = 0; turn < 4; ++turn) server.freed_on(turn % 2 ? kSide : kThird);
  CHECK(server.reserved() == 2 * kSize);
}

TEST_CASE_FIXTURE(Server, "graphs of one pool share its memory, whichever streams they are on") {
  constexpr PoolId kGraphs{1, 0};
  size_t size = kSize;
  SUBCASE("large") {}
  SUBCASE("small") {
    size = 512;
  }
  begin_capture(kGraphs, kSide);
  const Address block = freed_on(kSide, size);
  end_capture(kGraphs, kSide);
  begin_capture(kGraphs, kThird);
  CHECK(freed_on(kThird, size) == block);
  end_capture(kGraphs, kThird);

  heap.private_pools().release(kGraphs);
  heap.private_pools().release(kGraphs);
  heap.release_free_extents();
  CHECK(driver.mapped_bytes() + driver.reservations() == 0);
}

TEST_CASE_FIXTURE(Server, "two streams of one capture do not share a block") {
  const auto capturing = [this](StreamHandle stream) { return is_capturing({&driver, stream}); };
  heap.private_pools().begin_route({1, 0}, capturing, kSide);
  driver.set_capturing(kSide, true);
  driver.join_capture(kThird, kSide);
  const Address block = freed_on(kSide);
  CHECK(allocate(kSize, kThird) != block);
}

TEST_CASE("no kernel of a random program finds its freed block overwritten by another stream") {
  const StreamHandle streams[] = {kMain, kSide, kThird, kFourth};
  size_t transfers = 0;
  for (uint64_t seed = 0; seed < 8; ++seed) {
    CAPTURE(seed);
    Server server;
    std::mt19937_64 random(seed);
    struct Use {
      Range range;
      StreamHandle stream;
      // The stream that has yet to read it, once it is freed.
      std::shared_ptr<std::optional<StreamHandle>> reader;
    };
    std::vector<Use> live, freed;
    for (int step = 0; step < 600; ++step) {
      const StreamHandle stream = streams[random() % 4];
      const uint64_t dice = random() % 100;
      if (dice < 35 && live.size() < 12) {
        const size_t size = (2 + random() % 30) * kMiB;
        const Address block = server.allocate(size, stream);
        for (const Use& use : live) REQUIRE(overlap(use.range, {block, size}).size == 0);
        // A stream's own cache is the program's to order, as on the stock allocator.
        std::erase_if(freed, [&](const Use& use) {
          if (overlap(use.range, {block, size}).size == 0) return false;
          if (use.stream != stream) {
            ++transfers;
            REQUIRE(use.reader->value_or(stream) == stream);
          }
          return true;
        });
        live.push_back({{block, size}, stream, {}});
      } else if (dice < 70 && !live.empty()) {
        std::swap(live[random() % live.size()], live.back());
        Use& use = freed.emplace_back(live.back());
        live.pop_back();
        use.reader = std::make_shared<std::optional<StreamHandle>>(stream);
        server.driver.launch(stream, [reader = use.reader] { reader->reset(); });
        Heap::free(use.range.start);
      } else if (dice < 97) {
        server.driver.run(stream);
      } else if (dice < 99) {
        server.synchronize();
      } else {
        server.heap.release_free_extents();
      }
      server.validate();
      REQUIRE(server.reserved() == server.driver.created_bytes());
    }
    for (const Use& use : live) Heap::free(use.range.start);
    server.heap.release_free_extents();
    CHECK(server.driver.mapped_bytes() == 0);
    server.heap.for_each_pool([](const Pool& pool) { CHECK(pool.empty()); });
  }
  CHECK(transfers > 100);
}

TEST_CASE_FIXTURE(Server, "threads take each other's extents while the cache is emptied") {
  std::atomic<int> wrong = 0;
  const auto serve = [&](StreamHandle stream) {
    std::mt19937_64 random(address_of(stream));
    for (uint64_t turn = 0; turn < 300; ++turn) {
      const size_t size = (8 + random() % 24) * kMiB;
      const Address block = allocate(size, stream);
      word_at(block) = word_at(block + size - 8) = address_of(stream);
      std::this_thread::yield();
      wrong += word_at(block) != address_of(stream) || word_at(block + size - 8) != word_at(block);
      Heap::free(block);
      if (turn % 3 == 0) heap.stamp_before_wait();
      if (turn % 100 == 50) heap.release_free_extents();
    }
  };
  {
    const std::jthread threads[] = {std::jthread(serve, kSide), std::jthread(serve, kThird),
                                    std::jthread(serve, kFourth)};
  }
  CHECK(wrong == 0);
  validate();
}
