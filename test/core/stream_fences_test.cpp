#include <thread>

#include "driver/waitlist.h"
#include "heap_fixture.h"

using namespace ipcrc;

namespace {

struct Fenced {
  StreamFence fence_busy(StreamHandle stream) {
    driver.launch(stream);
    return fences.record({&driver, stream}).value();
  }

  TestDriver driver;
  CaptureRecord captures;
  StreamFences fences{captures};
};

}  // namespace

TEST_CASE_FIXTURE(Fenced, "fencing an idle stream queues nothing") {
  CHECK(fences.passed(fences.record({&driver, kMain}).value()));
  CHECK(driver.queued_commands(kMain) == 0);
}

TEST_CASE_FIXTURE(Fenced, "a fence arrives when its own stream reaches it") {
  const StreamFence main = fence_busy(kMain), side = fence_busy(kSide);
  driver.run(kSide);
  CHECK(fences.passed(side));
  CHECK_FALSE(fences.passed(main));
  CHECK_FALSE(fences.all_passed());
  driver.run(kMain);
  CHECK(fences.all_passed());
}

TEST_CASE_FIXTURE(Fenced, "a capturing stream can't be fenced") {
  driver.set_capturing(kMain, true);
  CHECK_FALSE(fences.record({&driver, kMain}).has_value());
}

TEST_CASE_FIXTURE(Fenced, "any number of fences behind one kernel never fills the stream") {
  StreamFence last = fence_busy(kMain);
  for (int i = 0; i < 5000; ++i) last = fences.record({&driver, kMain}).value();
  CHECK(driver.queued_commands(kMain) == 1 + StreamFences::kMostLocalStores);
  fences.advance();
  CHECK_FALSE(fences.passed(last));
  driver.run(kMain);
  fences.advance();
  CHECK(fences.passed(last));
  CHECK_FALSE(fences.needs_advancing());
}

TEST_CASE_FIXTURE(Fenced, "fences for a peer arrive with no driver call, and fill no stream") {
  const auto send = [&](int count) {
    StreamFence last;
    while (count-- > 0) last = fences.record_for_peer({&driver, kMain}).value();
    return last;
  };
  driver.launch(kMain);
  StreamFence last = send(1000);
  SUBCASE("as many as the stock allocator's events") {}
  SUBCASE("a longer burst, before this process waits for a peer") {
    last = send(4000);
    fences.end_bursts();
  }
  SUBCASE("a longer burst, after a moment") {
    last = send(4000);
    std::this_thread::sleep_for(StreamFences::kBurstGap);
    fences.advance();
  }
  CHECK(driver.queued_commands(kMain) == 1 + StreamFences::kMostQueuedStores);
  CHECK(driver.most_on_a_created_stream() <= StreamFences::kMostOverflowStores + 1);
  driver.run_created_streams();
  CHECK_FALSE(fences.passed(last));
  driver.run(kMain);
  driver.run_created_streams();
  CHECK(fences.passed(last));
  CHECK(fences.all_passed());
  CHECK(driver.live_events() == 0);
}

TEST_CASE_FIXTURE(Fenced, "an overflow stream that lags never takes an arrival back") {
  driver.launch(kMain);
  StreamFence last;
  for (int i = 0; i < 1100; ++i) last = fences.record_for_peer({&driver, kMain}).value();
  driver.run(kMain);
  fences.advance();
  const bool early = fences.passed(last);
  driver.run_created_streams();
  CHECK((!early || fences.passed(last)));
  fences.advance();
  CHECK(fences.passed(last));
}

TEST_CASE_FIXTURE(Fenced, "counters are reused once there are more streams than counters") {
  const StreamFence stuck = fence_busy(kMain);
  for (uintptr_t number = 1; number < MappedCounters::kCount + 50; ++number) {
    const StreamFence fence = fence_busy(stream_number(number));
    REQUIRE_FALSE(fences.passed(fence));
    driver.run(stream_number(number));
    REQUIRE(fences.passed(fence));
  }
  CHECK_FALSE(fences.passed(stuck));
}

TEST_CASE_FIXTURE(Fenced, "a slow stream holds up only the items that wait for it") {
  Waitlist<int> waitlist(fences);
  const auto add = [&](int item, std::vector<StreamHandle> handles) {
    StreamSet streams;
    for (StreamHandle handle : handles) {
      driver.launch(handle);
      streams.add({&driver, handle});
    }
    FenceSet fence;
    fence.add(fences, streams);
    waitlist.add(item, fence);
  };
  const auto passed = [&] {
    std::set<int> items;
    waitlist.take_passed([&](int item) { items.insert(item); });
    return items;
  };
  add(1, {kMain});
  add(2, {kMain, kSide});
  add(3, {kSide});
  CHECK(passed().empty());
  driver.run(kSide);
  CHECK(passed() == std::set{3});
  driver.run(kMain);
  CHECK(passed() == std::set{1, 2});
  CHECK_FALSE(waitlist.needs_polling());
}
