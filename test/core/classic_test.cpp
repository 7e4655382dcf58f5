// Pools of classic memory, whose extents lie wherever the driver puts them.
#include <doctest/doctest.h>

#include <random>

#include "sleep_fixture.h"

using namespace ipcrc;

TEST_CASE_FIXTURE(SleepFixture, "classic blocks are found from any address, and all come back") {
  std::mt19937 random(18);
  std::vector<std::pair<Range, uint64_t>> live;
  for (uint64_t step = 1; step <= 2000; ++step) {
    const size_t size = round_up(1 + random() % (random() % 2 ? 200'000 : 12 * kMiB), 8);
    if (live.size() < 12) {
      const Region& region = random() % 8 ? kClassicDefaultRegion : kDefaultRegion;
      live.emplace_back(make(size, step, region), step);
      continue;
    }
    std::swap(live[random() % live.size()], live.back());
    const auto [block, pattern] = live.back();
    live.pop_back();
    REQUIRE(has_pattern(block, pattern));
    for (const Address inside :
         {block.start, block.start + random() % block.size, block.end() - 1}) {
      const BlockView view = Heap::view(inside).value();
      REQUIRE(view.range.start == block.start);
      REQUIRE(view.classic == view.region->classic);
      REQUIRE((!view.classic || Heap::export_extents(view.range).at(0)->range() == view.arena));
    }
    REQUIRE(Heap::free(block.start).size >= block.size);
    if (step % 50 == 0) empty_cache(runtime), validate();
  }
  for (const auto& [block, pattern] : live) Heap::free(block.start);
  empty_cache(runtime);
  CHECK(gpu.created_bytes() + reserved() + heap.supply().held() == 0);
  for (const auto& [block, pattern] : live) CHECK(!Heap::view(block.start));
}

TEST_CASE_FIXTURE(SleepFixture,
                  "a full device gives classic memory what mapped memory has cached") {
  Heap::free(make(200 * kMiB, 1, kDefaultRegion).start);
  const Range classic = make(200 * kMiB, 2, kClassicDefaultRegion);
  CHECK_THROWS_AS(make(100 * kMiB, 3, kClassicDefaultRegion), OutOfMemory);
  Heap::free(classic.start);
  CHECK(has_pattern(make(200 * kMiB, 4, kDefaultRegion), 4));
}

TEST_CASE_FIXTURE(SleepFixture, "classic memory stays awake, and its cache is emptied") {
  const Range kept = make(12 * kMiB, 1, kClassicDefaultRegion);
  Heap::free(make(16 * kMiB, 2, kClassicDefaultRegion).start);
  const SleepOutcome outcome = sleep(kClassicDefaultRegion);
  CHECK(std::pair(outcome.released_bytes, outcome.registered_bytes) ==
        std::pair(16 * kMiB, 12 * kMiB));
  CHECK(has_pattern(kept, 1));
}
