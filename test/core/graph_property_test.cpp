// Random captures, checkpoints and eager work, against a model of what graphs may write to.
#include <random>

#include "heap/checkpoint.h"
#include "heap_fixture.h"

using namespace ipcrc;

namespace {

class GraphModel : public HeapFixture {
 public:
  explicit GraphModel(uint64_t seed) : random_(seed) {}

  void step() {
    const size_t dice = pick(100);
    if (dice < 25) {
      allocate(kDefaultPool, pick(2) ? kMain : kSide);
    } else if (dice < 55) {
      free_one();
    } else if (dice < 65) {
      capture({1 + pick(3), 0}, /*fails=*/pick(6) == 0);
    } else if (dice < 73) {
      with_pool([this](PoolId id, Expected& pool) {
        pool.checkpoints.emplace_back(Checkpoint(heap, id), live_in(id));
      });
    } else if (dice < 83) {
      with_pool([this](PoolId id, Expected& pool) { restore(id, pool); });
    } else if (dice < 89) {
      with_pool([this](PoolId id, Expected&) { delete_graph(id); });
    } else if (dice < 95) {
      driver.run(pick(2) ? kMain : kThird);
    } else {
      heap.release_free_extents();
    }
    check();
  }

  void finish() {
    while (!pools_.empty()) delete_graph(pools_.begin()->first);
    while (!live_.empty()) free_one();
    heap.release_free_extents();
    CHECK(active() + reserved() + driver.mapped_bytes() == 0);
  }

  int restored_blocks = 0;

 private:
  struct Live {
    size_t size;
    PoolId pool;
    bool operator==(const Live&) const = default;
  };
  using Blocks = std::map<Address, Live>;

  struct Expected {
    int graphs = 0;
    // All that its graphs write to in a replay, freed or not.
    std::set<Range> touched;
    std::vector<std::pair<Checkpoint, Blocks>> checkpoints;
  };

  static bool overlap(Range a, Range b) { return a.start < b.end() && b.start < a.end(); }
  size_t pick(size_t count) { return random_() % count; }

  template <class Action>
  void with_pool(Action action) {
    if (pools_.empty()) return;
    const auto entry = std::next(pools_.begin(), pick(pools_.size()));
    action(entry->first, entry->second);
  }

  Blocks live_in(PoolId pool) const {
    Blocks blocks = live_;
    std::erase_if(blocks, [pool](const auto& entry) { return entry.second.pool != pool; });
    return blocks;
  }

  Range allocate(PoolId pool, StreamHandle stream) {
    const size_t size = kBlockAlignment * (1 + pick(size_t{1} << pick(15)));
    const Range range{HeapFixture::allocate(size, stream), size};
    bool clash = false;
    for (const auto& [address, other] : live_) clash |= overlap(range, {address, other.size});
    for (const auto& [id, other] : pools_) {
      for (const Range touched : other.touched) clash |= id != pool && overlap(range, touched);
    }
    REQUIRE_FALSE(clash);
    live_[range.start] = {size, pool};
    if (pick(5) == 0) {
      driver.launch(kThird);
      Heap::record_stream(range.start, {&driver, pick(2) ? kThird : kSide});
    }
    return range;
  }

  void free_one() {
    if (live_.empty()) return;
    const auto entry = std::next(live_.begin(), pick(live_.size()));
    REQUIRE(Heap::free(entry->first).size == entry->second.size);
    live_.erase(entry);
  }

  void capture(PoolId id, bool fails) {
    std::set<Range> touched;
    begin_capture(id, kSide);
    for (size_t steps = pick(16); steps > 0; --steps) {
      const size_t dice = pick(10);
      if (dice < 5) touched.insert(allocate(id, kSide));
      if (dice == 5) allocate(kDefaultPool, kMain);
      if (dice == 6) heap.release_free_extents();
      if (dice > 6) free_one();
    }
    if (fails) {
      driver.set_capturing(kSide, false);
      REQUIRE(heap.private_pools().end_failed_captures());
      return;
    }
    end_capture(id, kSide);
    ++pools_[id].graphs;
    pools_[id].touched.merge(touched);
  }

  void delete_graph(PoolId id) {
    heap.private_pools().release(id);
    if (--pools_[id].graphs == 0) pools_.erase(id);
  }

  void restore(PoolId id, Expected& pool) {
    if (pool.checkpoints.empty()) return;
    const auto& [checkpoint, then] = pool.checkpoints[pick(pool.checkpoints.size())];
    const auto addresses = [](const Blocks& blocks) {
      std::set<Address> keys;
      for (const auto& entry : blocks) keys.insert(entry.first);
      return keys;
    };
    const Checkpoint::Change change = checkpoint.restore(heap);
    REQUIRE(std::set(change.freed.begin(), change.freed.end()) == addresses(live_in(id)));
    REQUIRE(std::set(change.allocated.begin(), change.allocated.end()) == addresses(then));
    for (const Address address : change.freed) live_.erase(address);
    live_.insert(then.begin(), then.end());
    restored_blocks += static_cast<int>(then.size());
  }

  void check() {
    validate();
    size_t bytes = 0;
    for (const auto& [address, block] : live_) bytes += block.size;
    REQUIRE(allocated() == bytes);
    for (const auto& [id, pool] : pools_) {
      REQUIRE(heap.private_pools().users(id) == pool.graphs);
      REQUIRE(Checkpoint::live_now(heap, id).size() == live_in(id).size());
      // A replay, which faults if any of it has been unmapped or moved.
      for (const Range range : pool.touched) word_at(range.start) = word_at(range.end() - 8) = 1;
    }
  }

  std::mt19937_64 random_;
  Blocks live_;
  std::map<PoolId, Expected> pools_;
};

}  // namespace

TEST_CASE("graph pools and their checkpoints agree with their model") {
  int restored_blocks = 0;
  for (uint64_t seed = 0; seed < 16; ++seed) {
    CAPTURE(seed);
    GraphModel model(seed);
    for (int step = 0; step < 400; ++step) model.step();
    model.finish();
    restored_blocks += model.restored_blocks;
  }
  CHECK(restored_blocks > 500);
}
