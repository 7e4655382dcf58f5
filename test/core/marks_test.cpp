#include <thread>

#include "driver/waitlist.h"
#include "heap_fixture.h"

using namespace ipcrc;

namespace {

struct MarksFixture {
  Mark mark_busy(StreamHandle stream) {
    driver.launch(stream);
    return marks.mark({&driver, stream}).value();
  }

  TestDriver driver;
  Marks marks;
};

}  // namespace

TEST_CASE_FIXTURE(MarksFixture, "marking an idle stream queues nothing") {
  CHECK(marks.arrived(marks.mark({&driver, kMain}).value()));
  CHECK(driver.queued_commands(kMain) == 0);
}

TEST_CASE_FIXTURE(MarksFixture, "a mark arrives when its own stream reaches it") {
  const Mark main = mark_busy(kMain), side = mark_busy(kSide);
  driver.run(kSide);
  CHECK(marks.arrived(side));
  CHECK_FALSE(marks.arrived(main));
  CHECK_FALSE(marks.all_arrived());
  driver.run(kMain);
  CHECK(marks.all_arrived());
}

TEST_CASE_FIXTURE(MarksFixture, "a capturing stream can't be marked") {
  driver.set_capturing(kMain, true);
  CHECK_FALSE(marks.mark({&driver, kMain}).has_value());
}

TEST_CASE_FIXTURE(MarksFixture, "any number of marks behind one kernel never fills the stream") {
  Mark last = mark_busy(kMain);
  for (int i = 0; i < 5000; ++i) last = marks.mark({&driver, kMain}).value();
  CHECK(driver.queued_commands(kMain) == 1 + Marks::kMostLocalStores);
  marks.advance();
  CHECK_FALSE(marks.arrived(last));
  driver.run(kMain);
  marks.advance();
  CHECK(marks.arrived(last));
  CHECK_FALSE(marks.needs_advancing());
}

TEST_CASE_FIXTURE(MarksFixture, "marks for a peer arrive with no driver call, and fill no stream") {
  const auto send = [&](int count) {
    Mark last;
    while (count-- > 0) last = marks.mark_for_peer({&driver, kMain}).value();
    return last;
  };
  driver.launch(kMain);
  Mark last = send(1000);
  SUBCASE("as many as the stock allocator's events") {}
  SUBCASE("a longer burst, before this process waits for a peer") {
    last = send(4000);
    marks.end_bursts();
  }
  SUBCASE("a longer burst, after a moment") {
    last = send(4000);
    std::this_thread::sleep_for(Marks::kBurstGap);
    marks.advance();
  }
  CHECK(driver.queued_commands(kMain) == 1 + Marks::kMostQueuedStores);
  CHECK(driver.most_on_a_created_stream() <= Marks::kMostOverflowStores + 1);
  driver.run_created_streams();
  CHECK_FALSE(marks.arrived(last));
  driver.run(kMain);
  driver.run_created_streams();
  CHECK(marks.arrived(last));
  CHECK(marks.all_arrived());
  CHECK(driver.live_events() == 0);
}

TEST_CASE_FIXTURE(MarksFixture, "an overflow stream that lags never takes an arrival back") {
  driver.launch(kMain);
  Mark last;
  for (int i = 0; i < 1100; ++i) last = marks.mark_for_peer({&driver, kMain}).value();
  driver.run(kMain);
  marks.advance();
  const bool early = marks.arrived(last);
  driver.run_created_streams();
  CHECK((!early || marks.arrived(last)));
  marks.advance();
  CHECK(marks.arrived(last));
}

TEST_CASE_FIXTURE(MarksFixture, "counters are reused once there are more streams than counters") {
  const Mark stuck = mark_busy(kMain);
  for (uintptr_t number = 1; number < Words::kCount + 50; ++number) {
    const Mark mark = mark_busy(stream_number(number));
    REQUIRE_FALSE(marks.arrived(mark));
    driver.run(stream_number(number));
    REQUIRE(marks.arrived(mark));
  }
  CHECK_FALSE(marks.arrived(stuck));
}

TEST_CASE_FIXTURE(MarksFixture, "a slow stream holds up only the items that wait for it") {
  Waitlist<int> waitlist(marks);
  const auto add = [&](int item, std::vector<StreamHandle> handles) {
    StreamSet streams;
    for (StreamHandle handle : handles) {
      driver.launch(handle);
      streams.add({&driver, handle});
    }
    Fence fence;
    fence.add(marks, streams);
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
