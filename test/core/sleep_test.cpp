// Sleep and wake, on streams that lag and calls that fail.
#include "ipc/node.h"
#include "process_fixture.h"
#include "sleep_fixture.h"

using namespace ipcrc;

namespace {

using Call = TestDriver::Call;
constexpr PoolId kGraph{1, 0};

struct Sleeping : SleepFixture {
  ~Sleeping() override { validate(); }

  size_t copied_by_a_sleep() {
    const size_t before = sleeper().copied_bytes();
    sleep();
    wake();
    return sleeper().copied_bytes() - before;
  }
  void begin_capture() {
    gpu.current_stream = kSide;
    begin_route(runtime, heap, kGraph,
                [this](StreamHandle on) { return is_capturing({&gpu, on}); });
    gpu.set_capturing(kSide, true);
  }
  void end_capture() {
    gpu.set_capturing(kSide, false);
    end_route(runtime, heap, kGraph);
  }
};

}  // namespace

TEST_CASE_FIXTURE(Sleeping, "a region gives all its memory back, and wakes with what was queued") {
  const Range small = make(512, 1), large = make(9 * kMiB, 2, kWeights, kSide);
  const Range other = make(2 * kMiB, 3, kCache);
  Heap::free(make(6 * kMiB, 0).start);
  gpu.launch(kThird, [=] { fill_with(large, 4); });

  const size_t before = reserved();
  CHECK(sleep().released_bytes == before - other.size);
  CHECK(gpu.created_bytes() == other.size);
  CHECK(reserved() == other.size);
  CHECK_FALSE(gpu.can_access(large.start));
  CHECK(has_pattern(other, 3));
  CHECK_MESSAGE(backup_bytes() == 9 * kMiB + 4096, "it has only the live blocks");

  wake();
  CHECK(has_pattern(small, 1));
  CHECK(has_pattern(large, 4));
  CHECK(reserved() == gpu.created_bytes());
}

TEST_CASE_FIXTURE(Sleeping, "a later sleep copies only the parts that have changed") {
  const Range block = make(6 * kMiB, 1);
  CHECK(copied_by_a_sleep() == block.size);
  CHECK(copied_by_a_sleep() == 0);
  word_at(block.start + 3 * kMiB + 8) = 1;
  CHECK(copied_by_a_sleep() == Hasher::kLargestPart);
  CHECK(word_at(block.start + 3 * kMiB + 8) == 1);

  SUBCASE("a sleep that loses the contents does not spoil the comparison") {
    sleep(kWeights, /*keep=*/false);
    wake();
    fill_with(block, 2);
    CHECK(copied_by_a_sleep() == block.size);
    CHECK(has_pattern(block, 2));
  }
  SUBCASE("nor does dropping the backup") {
    sleeper().drop_backups();
    CHECK(backup_bytes() == 0);
    CHECK(copied_by_a_sleep() == block.size);
  }
}

TEST_CASE("the hash sees any one bit, and words that have changed places") {
  Hasher hasher;
  std::vector<uint64_t> words(64);
  const Range part{address_of(words.data()), words.size() * 8};
  std::set<Digest> digests{hasher.digests_of({&part, 1})[0]};
  for (size_t bit = 0; bit < part.size * 8; ++bit) {
    words[bit / 64] = uint64_t{1} << bit % 64;
    digests.insert(hasher.digests_of({&part, 1})[0]);
    words[bit / 64] = 0;
  }
  CHECK(digests.size() == part.size * 8 + 1);
  CHECK_MESSAGE(!digests.contains(Hasher().digests_of({&part, 1})[0]), "each has its own key");
}

TEST_CASE_FIXTURE(Sleeping,
                  "what is written to a backup wakes up, and a late write changes nothing") {
  const Range block = make(2 * kMiB, 1);
  sleep();
  const Backup::View view = sleeper().view(block);
  CHECK(gpu.is_attached({view.on_host, block.size}));
  gpu.launch(kSide, [&] { fill_with({view.on_host, block.size}, 2); });
  wake();
  CHECK(has_pattern(block, 2));
  CHECK_THROWS_AS(sleeper().view(block), std::invalid_argument);

  for (int round = 0; round < 2; ++round) {
    fill_with({view.on_host, block.size}, 3);
    CHECK(copied_by_a_sleep() == block.size);
    CHECK(has_pattern(block, 2));
  }
  sleeper().drop_backups();
  CHECK_MESSAGE(has_pattern({view.on_host, block.size}, 2), "the view keeps its memory");
}

TEST_CASE_FIXTURE(Sleeping, "new memory is awake, and what is freed in its sleep never wakes") {
  const Range kept = make(4096, 1), freed = make(4096, 2), whole = make(8 * kMiB, 3);
  sleep();
  Heap::free(freed.start);
  Heap::free(whole.start);
  const Range fresh = make(4096, 4);
  CHECK(gpu.created_bytes() == 2 * kMiB);
  CHECK(sleep().released_bytes == 2 * kMiB);
  wake();
  wake();
  CHECK(has_pattern(kept, 1));
  CHECK(has_pattern(fresh, 4));
  CHECK(gpu.created_bytes() == 4 * kMiB);
}

TEST_CASE_FIXTURE(Sleeping, "a graph's pool keeps its free blocks too") {
  begin_capture();
  const Range saved_for_backward = make(3 * kMiB, 1, kWeights, kSide);
  Heap::free(saved_for_backward.start);
  CHECK_THROWS_WITH(sleep(), doctest::Contains("being captured"));
  end_capture();
  sleep();
  CHECK(gpu.created_bytes() == 0);
  empty_cache(runtime);
  wake();
  CHECK(has_pattern(saved_for_backward, 1));
}

TEST_CASE_FIXTURE(Sleeping, "a sleep whose backup fails has unmapped nothing") {
  const Range blocks[] = {make(2 * kMiB, 1), make(2 * kMiB, 1)};
  for (const auto& [call, skip] :
       {std::pair(Call::kAttach, 0), {Call::kCopy, 0}, {Call::kCopy, 1}}) {
    gpu.fail(call, skip);
    CHECK_THROWS(sleep());
    CHECK(reserved() == 4 * kMiB);
    for (const Range block : blocks) CHECK(has_pattern(block, 1));
  }
  CHECK(copied_by_a_sleep() == 4 * kMiB);
}

TEST_CASE_FIXTURE(Sleeping,
                  "a backup that the host has no room for is refused before any is pinned") {
  struct : SharingHooks {
    void entered_limbo(Slot) override {}
    void extents_released(std::span<const ExtentId>) override {}
  } nobody;
  TestDriver host{6 * kMiB};
  MappedMemory memory{host};
  Sleeper cramped(heap, {host, memory}, [] { return nullptr; }, nobody);
  const Range blocks[] = {make(4 * kMiB, 1), make(4 * kMiB, 1, kCache)};
  const SleepOrder orders[] = {{&kWeights, true}, {&kCache, true}};
  CHECK_THROWS_WITH_AS(cramped.sleep(orders, {}),
                       doctest::Contains("needs 8 MiB more, and only 6 MiB"), NoRoom);
  CHECK(host.created_bytes() == 0);
  for (const Range block : blocks) CHECK(has_pattern(block, 1));
}

TEST_CASE_FIXTURE(Sleeping, "a wake with too little memory takes none, and works later") {
  const Range blocks[] = {make(4 * kMiB, 1), make(4 * kMiB, 1)};
  sleep();
  const Range others = make(250 * kMiB, 2, kDefaultRegion);
  CHECK_THROWS_WITH_AS(wake(), doctest::Contains("Region 'weights' is asleep, and needs 8 MiB"),
                       NoRoom);
  CHECK(gpu.created_bytes() == others.size);
  Heap::free(others.start);
  wake();
  for (const Range block : blocks) CHECK(has_pattern(block, 1));
}

TEST_CASE_FIXTURE(Sleeping,
                  "a block that reaches into an extent that stays awake sleeps as a whole") {
  const Range registered = make(3 * kMiB, 1), across = make(5 * kMiB, 2);
  REQUIRE(across.start == registered.end());
  std::shared_ptr<void> keeper = Heap::keep_awake(registered);
  CHECK(sleep().registered_bytes == 4 * kMiB);
  CHECK(has_pattern(registered, 1));
  fill_with({sleeper().view(across).on_host, across.size}, 3);
  SUBCASE("and the rest may follow") {
    keeper.reset();
    sleep();
    CHECK(gpu.created_bytes() == 0);
  }
  SUBCASE("or not") {}
  wake();
  CHECK(has_pattern(registered, 1));
  CHECK(has_pattern(across, 3));
}
