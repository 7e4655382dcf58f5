// Random use of the heap, with driver failures, against a model that is only a list of blocks.
#include <cmath>
#include <random>

#include "heap/snapshot.h"
#include "heap_fixture.h"

using namespace ipcrc;

namespace {

class HeapModel : public HeapFixture {
 public:
  explicit HeapModel(uint64_t seed) : HeapFixture(192 * kMiB), random_(seed) {}

  void step() {
    const size_t dice = pick(100);
    if (dice < 38) {
      allocate();
    } else if (dice < 70) {
      with_block(Stage::kLive, &HeapModel::free);
    } else if (dice < 78) {
      with_block(Stage::kLive, &HeapModel::use_on_other_stream);
    } else if (dice < 82) {
      with_block(Stage::kLive, &HeapModel::share);
    } else if (dice < 87) {
      with_block(Stage::kLimbo, &HeapModel::end_limbo);
    } else if (dice < 90) {
      driver.launch(any_stream());
    } else if (dice < 93) {
      driver.run(any_stream());
    } else if (dice < 97) {
      driver.fail(static_cast<TestDriver::Call>(pick(7)), static_cast<int>(pick(2)));
    } else if (dice < 99) {
      tolerating_failure([&] { heap.release_free_extents(); });
    } else {
      heap.statistics().reset_peaks();
      for (Reading& cell : expected_.cells) cell.peak = cell.current;
    }
    check();
  }

  void finish() {
    driver.stop_failing();
    for (auto& [address, block] : blocks_) {
      if (block.stage == Stage::kLive) free(address, block);
      if (block.stage == Stage::kLimbo) end_limbo(address, block);
    }
    for (StreamHandle stream : kStreams) driver.run(stream);
    check();
    CHECK(blocks_.empty());
    heap.for_each_pool([](const Pool& pool) {
      pool.for_each_block([](const Block& block) {
        // With validate(), which allows no two neighbours of a kind: each segment is one block.
        REQUIRE_FALSE(block.in_use());
      });
    });
    heap.release_free_extents();
    validate();
    CHECK(reserved() == 0);
    CHECK(driver.created_bytes() + driver.mapped_bytes() == 0);
  }

  int out_of_memory = 0, injected = 0, waited = 0;

 private:
  enum class Stage { kLive, kLimbo, kDropped };
  static inline const StreamHandle kStreams[] = {kMain, kSide, kThird};

  struct Expected {
    size_t size, requested;
    StreamHandle stream;
    uint64_t pattern;
    Stage stage = Stage::kLive;
    bool shared = false;
    std::set<StreamHandle> others = {};
    // Work on other streams that was queued before the free, and has not run.
    int kernels = 0;
  };

  size_t pick(size_t count) { return random_() % count; }
  StreamHandle any_stream() { return kStreams[pick(3)]; }

  void with_block(Stage stage, void (HeapModel::*action)(Address, Expected&)) {
    if (blocks_.empty()) return;
    auto entry = std::next(blocks_.begin(), pick(blocks_.size()));
    while (entry != blocks_.end() && entry->second.stage != stage) ++entry;
    if (entry != blocks_.end()) (this->*action)(entry->first, entry->second);
  }

  template <class Action>
  void tolerating_failure(Action action) {
    try {
      action();
    } catch (const OutOfMemory&) {
      ++out_of_memory;
    } catch (const std::runtime_error& error) {
      REQUIRE(error.what() == std::string("injected failure"));
      ++injected;
    }
  }

  void count(Gauge gauge, const Expected& block, int64_t amount) {
    for (const Scope scope : {Scope::kAll, scope_of(size_class_of(block.size))}) {
      Reading& cell = expected_.cells[cell_of(gauge, scope)];
      cell.peak = std::max(cell.peak, cell.current += amount);
      (amount > 0 ? cell.raised : cell.lowered) += std::abs(amount);
    }
  }
  void count_allocated(const Expected& block, int64_t sign) {
    count(Gauge::kAllocatedBlocks, block, sign);
    count(Gauge::kAllocatedBytes, block, sign * static_cast<int64_t>(block.size));
  }
  void count_active(const Expected& block, int64_t sign) {
    count(Gauge::kActiveBlocks, block, sign);
    count(Gauge::kActiveBytes, block, sign * static_cast<int64_t>(block.size));
    count(Gauge::kRequestedBytes, block, sign * static_cast<int64_t>(block.requested));
  }

  void allocate() {
    const auto requested = static_cast<size_t>(std::exp2(static_cast<double>(pick(2500)) / 100));
    const StreamHandle stream = any_stream();
    tolerating_failure([&] {
      const Address address = HeapFixture::allocate(requested, stream);
      // The heap may have waited for the device, and freed what that let go.
      forget_finished();
      const Expected block{round_up(requested, kBlockAlignment), requested, stream, random_()};
      REQUIRE(address % kBlockAlignment == 0);
      for (const auto& [other, taken] : blocks_) {
        REQUIRE((address + block.size <= other || other + taken.size <= address));
      }
      word_at(address) = word_at(address + block.size - 8) = block.pattern;
      blocks_.emplace(address, block);
      count_allocated(block, 1);
      count_active(block, 1);
    });
  }

  void use_on_other_stream(Address address, Expected& block) {
    const StreamHandle stream = any_stream();
    Heap::record_stream(address + pick(block.size), {&driver, stream});
    if (stream != block.stream) block.others.insert(stream);
  }

  void share(Address address, Expected& block) {
    Heap::set_slot(address, 1);
    block.shared = true;
  }

  void free(Address address, Expected& block) {
    for (StreamHandle stream : block.others) {
      ++block.kernels;
      ++waited;
      driver.launch(stream, [address, &block] {
        REQUIRE(word_at(address) == block.pattern);
        --block.kernels;
      });
    }
    REQUIRE(word_at(address + block.size - 8) == block.pattern);
    // The block's own stream may still be using it too. Reading it faults if it has been unmapped.
    if (pick(2) == 0) {
      driver.launch(block.stream,
                    [address] { std::ignore = *reinterpret_cast<volatile char*>(address); });
    }
    REQUIRE(Heap::free(address).size == block.size);
    block.stage = block.shared ? Stage::kLimbo : Stage::kDropped;
    if (!block.shared) count_allocated(block, -1);
  }

  void end_limbo(Address address, Expected& block) {
    REQUIRE(word_at(address) == block.pattern);
    Heap::end_limbo(address);
    block.stage = Stage::kDropped;
    count_allocated(block, -1);
  }

  void forget_finished() {
    std::erase_if(blocks_, [&](const auto& entry) {
      const bool finished = entry.second.stage == Stage::kDropped && entry.second.kernels == 0;
      if (finished) count_active(entry.second, -1);
      return finished;
    });
  }

  void check() {
    heap.finish_waiting();
    forget_finished();
    validate();
    // Reading settles the peaks, and would hide one that the heap had missed.
    if (pick(16) != 0) return;
    const Readings actual = heap.statistics().read();
    for (size_t cell = 0; cell < kCells; ++cell) {
      if (static_cast<Gauge>(cell % kGauges) >= Gauge::kExtents) continue;
      CAPTURE(cell);
      REQUIRE(actual.cells[cell] == expected_.cells[cell]);
    }
    REQUIRE(current(Gauge::kSegments) == snapshot(heap).size());
    REQUIRE(reserved() == driver.created_bytes());
    // A moved extent is mapped twice for a while.
    REQUIRE(reserved() <= driver.mapped_bytes());
  }

  std::mt19937_64 random_;
  std::map<Address, Expected> blocks_;
  Readings expected_;
};

}  // namespace

TEST_CASE("the heap agrees with its model: no overlap, exact statistics, and all merges back") {
  int out_of_memory = 0, injected = 0, waited = 0;
  for (uint64_t seed = 0; seed < 12; ++seed) {
    CAPTURE(seed);
    HeapModel model(seed);
    for (int step = 0; step < 1500; ++step) model.step();
    model.finish();
    out_of_memory += model.out_of_memory;
    injected += model.injected;
    waited += model.waited;
  }
  // The runs must have reached the paths that they are for.
  CHECK(out_of_memory > 20);
  CHECK(injected > 20);
  CHECK(waited > 20);
}
