// Sleep of memory that several processes have. test/protocol/ kills them at every step of it.
#include <doctest/doctest.h>

#include <future>
#include <random>

#include "process_fixture.h"
#include "runtime/region_reports.h"

using namespace ipcrc;

namespace {

using Call = TestDriver::Call;

// Atomic, since ThreadSanitizer can't see an ordering that goes through two mappings of a table.
Word& shared_word(const std::unique_ptr<HoldRef>& ref) {
  return reinterpret_cast<Word&>(word_in(ref));
}

struct Trio {
  bool is_saved() { return first.node.residences_under(held->bytes()).at(0).second->is_saved(); }
  size_t backup_bytes() {
    size_t bytes = 0;
    for (Process* one : {owner.get(), &first, &second})
      bytes += one ? one->runtime.sleep_totals(one->heap()).backup_bytes : 0;
    return bytes;
  }
  void sleep_all(bool keep = true) {
    for (Process* one : {owner.get(), &first, &second}) one->sleep(keep);
  }

  std::unique_ptr<Process> owner = std::make_unique<Process>();
  Process first, second;
  const Address block = owner->make(7);
  const Message message = owner->send(block);
  std::unique_ptr<HoldRef> held = first.open(message), also_held = second.open(message);
};

}  // namespace

TEST_CASE_FIXTURE(Trio, "shared memory leaves the device with the last sleeper, in one backup") {
  CHECK(owner->sleep() == 2 * kMiB);
  CHECK(first.sleep() == 2 * kMiB);
  CHECK(owner->gpu.mapped_bytes() + first.gpu.mapped_bytes() == 0);
  CHECK(owner->gpu.created_bytes() == 2 * kMiB);
  CHECK(report_regions(owner->runtime, owner->heap()).at(0).awake_pids.size() == 1);
  CHECK(shared_word(also_held)++ == 7);

  second.sleep();
  CHECK(eventually([&] { return owner->gpu.created_bytes() == 0; }));
  CHECK(backup_bytes() == 2 * kMiB);
  CHECK(report_regions(owner->runtime, owner->heap()).at(0).awake_pids.empty());

  first.wake();
  CHECK(shared_word(held)++ == 8);
  owner->wake();
  CHECK(word_at(block) == 9);
  CHECK(second.gpu.mapped_bytes() == 0);
  CHECK(word_in(second.open(message)) == 9);
}

TEST_CASE_FIXTURE(Trio, "a sleeper saves the memory when the last process that is awake lets go") {
  owner->sleep(), first.sleep();
  shared_word(also_held) = 8;
  CHECK(never([&] { return is_saved(); }));
  also_held.reset();
  CHECK(eventually([&] { return is_saved(); }));
  owner.reset();
  first.wake();
  CHECK(shared_word(held) == 8);
}

TEST_CASE_FIXTURE(Trio, "an idle import keeps nothing on the device") {
  also_held.reset();
  CHECK(second.imported() == 2 * kMiB);
  owner->sleep(), first.sleep();
  CHECK(eventually([&] { return is_saved(); }));
  CHECK(second.imported() == 0);
}

TEST_CASE_FIXTURE(Trio, "what is asleep can't be sent, or opened once it is asleep everywhere") {
  Process late;
  owner->sleep(), first.sleep();
  CHECK_THROWS_WITH(owner->send(block), doctest::Contains("asleep in region 'default'"));
  CHECK_THROWS_WITH(first.send(held->bytes().start),
                    doctest::Contains("asleep in region 'default'"));
  CHECK_THROWS_WITH(owner->open(message), doctest::Contains("asleep in this process's region"));
  CHECK(word_in(late.open(message)) == 7);
  second.sleep();
  REQUIRE(eventually([&] { return is_saved(); }));
  for (Process* opener : {&late, &first})
    CHECK_THROWS_WITH(opener->open(message),
                      doctest::Contains("'default', which is asleep in every"));
  second.wake();
  CHECK(word_in(late.open(message)) == 7);
}

TEST_CASE_FIXTURE(Trio, "contents are kept if any sleeper wants them, and else not copied") {
  owner->sleep(false), first.sleep(true), second.sleep(false);
  second.wake();
  CHECK(shared_word(also_held) == 7);
  for (Process* one : {owner.get(), &first, &second}) one->wake();
  for (Process* one : {owner.get(), &first, &second, owner.get()}) drop_backups(one->runtime);
  CHECK(backup_bytes() == 0);
  sleep_all(false);
  REQUIRE(eventually([&] { return is_saved(); }));
  CHECK(backup_bytes() == 0);
}

TEST_CASE_FIXTURE(Trio, "emptying the cache unpins the backup of an extent that has gone") {
  const size_t before = first.gpu.attached_bytes();
  sleep_all();
  first.wake();
  CHECK(first.gpu.attached_bytes() == before + 2 * kMiB);
  held.reset();
  CHECK(
      eventually([&] { return empty_cache(first.runtime), first.gpu.attached_bytes() == before; }));
}

TEST_CASE_FIXTURE(Trio, "a block that is open in two regions sleeps when both do") {
  static constexpr Region kOther{"other"};
  const auto again = first.node.open({&message, 1}, Process::kTimeout, std::nullopt, {&kOther});
  CHECK(first.sleep() == 0);
  CHECK(shared_word(held) == 7);
  CHECK(first.sleep(true, kOther) == 2 * kMiB);
  first.wake();
  CHECK(shared_word(held) == 7);
}

TEST_CASE("the owner's other blocks in a shared extent have a backup of their own") {
  Process owner, holder;
  const Address before = owner.make(1, 512), shared = owner.make(2, 512),
                after = owner.make(3, 512);
  const auto held = holder.open(owner.send(shared));
  owner.sleep();
  word_at(view_backup(owner.runtime, {after, 8}).on_host) = 30;
  CHECK_THROWS_WITH(view_backup(owner.runtime, {shared, 8}), doctest::Contains("kept_awake_by"));
  holder.sleep();
  word_at(view_backup(holder.runtime, held->bytes()).on_host) = 20;
  owner.wake();
  CHECK(std::vector{word_at(before), word_at(shared), word_at(after)} ==
        std::vector<uint64_t>{1, 20, 30});
}

TEST_CASE("a save copies nothing that is unchanged, unless the backup was written") {
  Process owner;
  const Address block = owner.make(7);
  owner.send(block);
  const auto copied_after_sleep = [&] {
    owner.sleep();
    return owner.runtime.sleep_totals(owner.heap()).copied_bytes;
  };
  CHECK(copied_after_sleep() == 2 * kMiB);
  owner.wake();
  CHECK(copied_after_sleep() == 2 * kMiB);
  word_at(view_backup(owner.runtime, {block, 8}).on_host) = 8;
  owner.wake();
  CHECK(std::exchange(word_at(block), 7) == 8);
  CHECK(copied_after_sleep() == 4 * kMiB);
  owner.wake();
  CHECK(word_at(block) == 7);
}

TEST_CASE("shared extents are copied largest first, and all are queued before any is awaited") {
  Process owner;
  for (const size_t size : {24 * kMiB, 64 * kMiB, 40 * kMiB})
    owner.send(owner.make(7, size), 1, {}, size);
  owner.sleep();
  const size_t in_sleep = owner.gpu.copies_and_waits().size();
  owner.wake();
  const std::vector<size_t> all = owner.gpu.copies_and_waits();
  for (const auto part : {std::span(all).first(in_sleep), std::span(all).subspan(in_sleep)}) {
    CHECK(std::ranges::count(part, 0) + 3 <= std::ssize(part));
    CHECK(std::ranges::is_sorted(part, std::greater()));
  }
}

TEST_CASE_FIXTURE(Trio, "a wait for peers does not include a later change of their own") {
  const auto table_in = [&](Process& holder, const std::unique_ptr<HoldRef>& ref) {
    return holder.node.residences_under(ref->bytes()).at(0).second->table();
  };
  const auto ours = table_in(first, held), theirs = table_in(second, also_held);
  const Residences::Changes changes = first.node.residences().nudge({ours});
  REQUIRE(eventually([&] { return ours->seen_by(theirs->seat()) == changes.at(ours); }));
  second.node.residences().nudge({theirs});
  const Time deadline = Clock::now() + Process::kTimeout;
  first.node.residences().await_others(changes, Process::kTimeout);
  CHECK(Clock::now() < deadline);
}

TEST_CASE("a head start lasts for as long as more is being saved, and then ends") {
  constexpr Duration kAlmost = HeadStart::kLength * 9 / 10;
  Time now = Clock::now();
  HeadStart head_start(now);
  for (size_t saved = 0; saved < 5; ++saved) CHECK(head_start.lasts(saved, now += kAlmost));
  // Another region of the same owner may wake and sleep for ever.
  CHECK(head_start.lasts(2, now += kAlmost));
  CHECK(!head_start.lasts(4, now += kAlmost));
}

TEST_CASE("a sleeper does not pin a backup while the process that has it pinned is still saving") {
  const auto sleeper_pins_nothing = [] {
    std::atomic<bool> slow = false, copying = false;
    Process owner, sleeper;
    owner.gpu.before_copy = [&] {
      if (!slow) return;
      copying = true;
      owner.gpu.run_created_streams();
      std::this_thread::sleep_for(HeadStart::kLength / 5);
    };
    std::vector<Message> messages;
    std::vector<std::unique_ptr<HoldRef>> held;
    // Each has an extent of its own, with only a page to hash: ThreadSanitizer makes that slow.
    while (held.size() < 30) {
      owner.stream = stream_number(16 * held.size());
      held.push_back(sleeper.open(messages.emplace_back(owner.send(owner.make(7, 512), 2))));
    }
    const size_t before = sleeper.gpu.attached_bytes();
    sleeper.sleep(), owner.sleep(), owner.wake();
    for (const Message& message : messages) ++shared_word(owner.open(message));

    // One extent comes free only when the owner has begun with the others.
    auto late = std::make_unique<Process>();
    auto held_late = late->open(messages[0]);
    slow = true;
    auto sleep = std::async(std::launch::async, [&] { owner.sleep(); });
    REQUIRE(eventually([&] { return copying.load(); }));
    held_late.reset(), late.reset(), sleep.get();
    REQUIRE(eventually([&] {
      return std::ranges::all_of(sleeper.node.residences().all(), &Residence::is_saved);
    }));
    return sleeper.gpu.attached_bytes() == before;
  };
  // On a busy machine the owner may really stand still for that long.
  CHECK(eventually(sleeper_pins_nothing));
}

TEST_CASE_FIXTURE(Trio, "sleeps, wakes, opens and failing driver calls in any order lose nothing") {
  std::mt19937 random(17);
  Process* const all[] = {owner.get(), &first, &second};
  Word* const words[] = {&reinterpret_cast<Word&>(word_at(block)), &shared_word(held),
                         &shared_word(also_held)};
  bool awake[] = {true, true, true};
  uint64_t value = 7;
  size_t failures = 0, saves = 0;
  for (int step = 0; step < 300; ++step) {
    const size_t who = random() % 3;
    if (awake[who]) REQUIRE((*words[who])++ == value++);
    const Call calls[] = {Call::kReserve, Call::kCreate, Call::kMap,
                          Call::kImport,  Call::kAttach, Call::kCopy};
    if (!awake[who] && random() % 3 == 0) all[who]->gpu.fail(calls[random() % std::size(calls)]);
    try {
      if (awake[who])
        all[who]->sleep(), awake[who] = false;
      else if (random() % 2 == 0)
        all[who]->wake(), awake[who] = true;
    } catch (const std::runtime_error&) {
      ++failures;
    }
    all[who]->gpu.stop_failing();
    saves += is_saved();
    REQUIRE((!is_saved() || std::ranges::count(awake, true) == 0));
  }
  CHECK(failures > 5);
  CHECK(saves > 20);
}
