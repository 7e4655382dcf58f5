// Random allocations, frees, sleeps, wakes and failing driver calls, against a model of the blocks.
#include <cmath>
#include <random>

#include "sleep_fixture.h"

using namespace ipcrc;

namespace {

class SleepModel : SleepFixture {
 public:
  explicit SleepModel(uint64_t seed) : SleepFixture(48 * kMiB), random_(seed) {}

  void run(int steps) {
    using Action = void (SleepModel::*)();
    constexpr Action kActions[] = {
        &SleepModel::add,      &SleepModel::add,   &SleepModel::add,         &SleepModel::remove,
        &SleepModel::remove,   &SleepModel::write, &SleepModel::sleep_one,   &SleepModel::wake_one,
        &SleepModel::wake_one, &SleepModel::tidy,  &SleepModel::register_one};
    while (steps-- > 0) {
      failing_ = pick(4) == 0;
      if (failing_) gpu.fail(kCalls[pick(std::size(kCalls))], static_cast<int>(pick(3)));
      (this->*kActions[pick(std::size(kActions))])();
      gpu.stop_failing();
      compare();
    }
    finish();
  }

  size_t wakes_with_data = 0, failed_sleeps = 0, failed_wakes = 0;

 private:
  using Call = TestDriver::Call;
  static constexpr Call kCalls[] = {Call::kCreate, Call::kMap,  Call::kGrant,
                                    Call::kAttach, Call::kCopy, Call::kSynchronize};
  static constexpr const Region* kRegions[] = {&kDefaultRegion, &kWeights, &kCache};

  struct Expected {
    Range bytes;
    const Region* region;
    uint64_t pattern;
    bool asleep = false;
    bool lost = false;
    std::shared_ptr<void> keeper = nullptr;
  };

  size_t pick(size_t count) { return random_() % count; }
  Expected* any_block() { return blocks_.empty() ? nullptr : &blocks_[pick(blocks_.size())]; }

  // Returns whether it succeeded. Only a full device or a failing call excuses a failure.
  template <class Action>
  bool attempt(Action action) {
    try {
      action();
      return true;
    } catch (const OutOfMemory&) {
    } catch (const NoRoom&) {
    } catch (const std::runtime_error&) {
      REQUIRE(failing_);
    }
    return false;
  }

  void add() {
    const size_t size = round_up(static_cast<size_t>(std::exp2(14 + pick(850) / 100.0)), 8);
    const Region* region = kRegions[pick(3)];
    const uint64_t pattern = random_();
    attempt([&] {
      blocks_.push_back({make(size, pattern, *region, pick(4) ? kMain : kSide), region, pattern});
    });
  }

  void remove() {
    Expected* block = any_block();
    if (block == nullptr) return;
    REQUIRE(Heap::free(block->bytes.start).size > 0);
    *block = blocks_.back();
    blocks_.pop_back();
  }

  void write() {
    Expected* block = any_block();
    if (block == nullptr || block->lost) return;
    const Address start = block->asleep ? sleeper().view(block->bytes).on_host : block->bytes.start;
    fill_with({start, block->bytes.size}, block->pattern = random_());
  }

  void register_one() {
    Expected* block = any_block();
    if (block == nullptr || block->asleep) return;
    block->keeper = block->keeper || pick(2) ? nullptr : Heap::keep_awake(block->bytes);
  }

  void sleep_one() {
    const Region* region = kRegions[pick(3)];
    const bool keep = pick(4) != 0;
    SleepOutcome slept;
    if (!attempt([&] { slept = sleep(*region, keep); })) return void(++failed_sleeps);
    for (Expected& block : blocks_) {
      if (block.region != region || block.asleep) continue;
      block.asleep = Heap::view(block.bytes.start)->sleep != Sleep::kAwake;
      block.lost = block.asleep && !keep;
      REQUIRE((block.asleep ? !block.keeper : slept.registered_bytes > 0));
    }
  }

  void wake_one() { wake_and_expect(kRegions[pick(3)]); }

  bool wake_and_expect(const Region* region) {
    if (!attempt([&] { wake(*region); })) return ++failed_wakes, false;
    for (Expected& block : blocks_) {
      if (block.region != region) continue;
      wakes_with_data += block.asleep && !block.lost;
      if (block.lost) fill_with(block.bytes, block.pattern);
      block.asleep = block.lost = false;
    }
    return true;
  }

  void tidy() {
    attempt([this] { pick(2) ? empty_cache(runtime) : sleeper().drop_backups(); });
  }

  void compare() {
    validate();
    REQUIRE(reserved() == gpu.created_bytes());
    for (const Expected& block : blocks_) {
      REQUIRE((Heap::view(block.bytes.start).value().sleep != Sleep::kAwake) == block.asleep);
      if (!block.asleep) REQUIRE(has_pattern(block.bytes, block.pattern));
    }
  }

  // One region at a time, since together they may not fit.
  void finish() {
    failing_ = false;
    for (Expected& block : blocks_) block.keeper = nullptr;
    for (const Region* region : kRegions) {
      wake_and_expect(region);
      compare();
      std::erase_if(blocks_, [&](const Expected& block) {
        return block.region == region && Heap::free(block.bytes.start).size > 0;
      });
    }
    empty_cache(runtime);
    sleeper().drop_backups();
    REQUIRE(gpu.created_bytes() + gpu.mapped_bytes() + gpu.attached_bytes() + gpu.live_events() ==
            0);
  }

  std::mt19937_64 random_;
  std::vector<Expected> blocks_;
  bool failing_ = false;
};

}  // namespace

TEST_CASE("no order of allocating, freeing, sleeping, waking and failing loses a byte") {
  size_t wakes_with_data = 0, failed_sleeps = 0, failed_wakes = 0;
  const char* wanted = std::getenv("IPCRC_SLEEP_SEEDS");
  for (uint64_t seed = 1; seed <= (wanted ? std::stoull(wanted) : 4); ++seed) {
    CAPTURE(seed);
    SleepModel model(seed);
    model.run(300);
    wakes_with_data += model.wakes_with_data;
    failed_sleeps += model.failed_sleeps;
    failed_wakes += model.failed_wakes;
  }
  CHECK(wakes_with_data > 100);
  CHECK(failed_sleeps > 0);
  CHECK(failed_wakes > 0);
}
