#include "heap/snapshot.h"
#include "heap_fixture.h"

using namespace ipcrc;
using Action = TraceEvent::Action;

namespace {

struct Traced : HeapFixture, Tracer {
  Traced() { journal.attach(this); }

  Stack capture_stack(Occasion occasion) override { return std::make_shared<Occasion>(occasion); }
  void trace(const TraceEvent& event) override {
    actions.push_back(event.action);
    on_event(event);
  }

  std::vector<Action> actions;
  std::function<void(const TraceEvent&)> on_event = [](const TraceEvent&) {};
};

}  // namespace

TEST_CASE_FIXTURE(Traced,
                  "a block's life is traced in order, and its free completes after its streams") {
  const Address block = allocate(2 * kMiB, kMain);
  driver.launch(kSide);
  Heap::record_stream(block, {&driver, kSide});
  Heap::free(block);
  CHECK(actions == std::vector{Action::kMap, Action::kAllocate, Action::kFreeRequested});
  actions.clear();
  heap.release_free_extents();
  CHECK(actions == std::vector{Action::kFreeCompleted, Action::kUnmap});
}

TEST_CASE_FIXTURE(Traced, "a MemPool's segment is mapped whenever a tracker hears of it") {
  const PoolId pool{0, 1};
  on_event = [&](const TraceEvent& event) {
    CHECK(driver.can_access(event.range.start));
    CHECK(event.pool == pool);
    CHECK_NOTHROW_MESSAGE(validate(), "this takes the stream's lock, which must be free");
  };
  heap.private_pools().retain(pool, {.fixed = true});
  heap.private_pools().begin_route(pool, [](StreamHandle) { return true; }, kMain);
  Heap::free(allocate(kMiB, kMain));
  heap.private_pools().end_route(pool);
  for (int user = 0; user < 2; ++user) heap.private_pools().release(pool);
  heap.release_free_extents(pool);
  CHECK(actions.front() == Action::kSegmentAllocate);
  CHECK(actions.back() == Action::kSegmentFree);
}

TEST_CASE_FIXTURE(Traced, "a tracker that throws does not break a free") {
  const Address block = allocate(kMiB, kMain);
  on_event = [](const TraceEvent&) { throw std::runtime_error("as this test wants"); };
  CHECK(Heap::free(block).size == kMiB);
  CHECK(actions.back() == Action::kFreeCompleted);
}

TEST_CASE_FIXTURE(Traced, "a snapshot tiles each segment, and keeps the stacks of blocks in use") {
  const Address freed = allocate(1000, kMain), waiting = allocate(1000, kMain);
  allocate(1000, kMain);
  driver.launch(kSide);
  Heap::record_stream(waiting, {&driver, kSide});
  Heap::free(waiting);
  Heap::free(freed);
  const std::vector<SegmentView> segments = snapshot(heap);
  REQUIRE(segments.size() == 1);
  CHECK(segments[0].range == Range{freed, 2 * kMiB});
  std::vector<std::tuple<size_t, size_t, bool, bool, bool>> blocks;
  for (const auto& block : segments[0].blocks) {
    blocks.emplace_back(block.size, block.requested, block.allocated, block.active,
                        block.stack != nullptr);
  }
  CHECK(blocks == decltype(blocks){{1024, 0, false, false, false},
                                   {1024, 1000, false, true, true},
                                   {1024, 1000, true, true, true},
                                   {2 * kMiB - 3072, 0, false, false, false}});
}
