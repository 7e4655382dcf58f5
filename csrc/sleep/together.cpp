#include "sleep/together.h"

#include "ipc/wire/open_errors.h"
#include "os/interrupt.h"
#include "os/report.h"

namespace ipcrc {
namespace {

using namespace std::chrono_literals;

constexpr Duration kPokingStep = 5ms;
// A follower answers a nudge in a millisecond or two. One that has not after this long is stopped.
constexpr Duration kNudgeWait = 150ms;
// The same where the contents depend on it: they are lost if we die before a sleeper has them.
constexpr Duration kHandoverWait = 1s;
// How long another process's copying may stand still before a sleep, or a wake, stops waiting.
constexpr Duration kSleepPatience = 2s;
constexpr Duration kWakePatience = 30s;

// Tells for how long a set of extents has not changed.
class Stillness {
 public:
  Duration of(std::span<const ResidencePtr> residences) {
    uint64_t sum = residences.size() << 32;
    for (const ResidencePtr& one : residences) sum += one->state().word();
    if (std::exchange(last_, sum) != sum) since_ = Clock::now();
    return Clock::now() - since_;
  }

 private:
  uint64_t last_ = 0;
  Time since_ = Clock::now();
};

// While it `defers`, those that only others have pinned are left to them.
std::vector<ResidencePtr> ours_to_copy(std::span<const ResidencePtr> residences, bool saved,
                                       bool defers) {
  std::vector<ResidencePtr> ours;
  std::ranges::copy_if(residences, std::back_inserter(ours), [&](const ResidencePtr& one) {
    return one->is_saved() == saved && one->use_by_others() == Residence::Use::kNone &&
           (!defers || one->is_pinned() || !one->is_pinned_by_others());
  });
  return ours;
}

void save_unless_awake(SharedBackups& backups, std::span<const ResidencePtr> asleep) {
  std::vector<ResidencePtr> rest(asleep.begin(), asleep.end());
  const Time began = Clock::now();
  HeadStart head_start(began);
  Stillness stillness;
  do {
    std::erase_if(rest, [](const ResidencePtr& one) {
      return one->is_saved() || one->table()->forbids_saving() || !one->is_asleep() ||
             one->use_by_others() == Residence::Use::kAwake;
    });
    if (rest.empty()) return;
    const size_t saved = std::ranges::count_if(asleep, &Residence::is_saved);
    const bool defers = head_start.lasts(saved, Clock::now());
    const std::vector<ResidencePtr> ours = ours_to_copy(rest, /*saved=*/false, defers);
    if ((ours.empty() || !backups.save(ours)) && !back_off_unless_interrupted(began)) return;
  } while (stillness.of(rest) < kSleepPatience);
}

}  // namespace

void gather_descriptors(Residences& residences, std::span<const Parting> partings) {
  bool any = false;
  for (const Parting& one : partings) {
    if (one.residence->is_asleep() || one.residence->can_hand_over()) continue;
    one.residence->ask_for_descriptor();
    any = true;
  }
  if (any) residences.await_round(kHandoverWait);
}

size_t room_to_save(std::span<const Parting> partings) {
  size_t needed = 0;
  for (const auto& [residence, kept] : partings) {
    if (residence->is_asleep() || residence->use_by_others() == Residence::Use::kAwake) continue;
    needed += kept.size - overlap(kept, residence->filled_pages()).size;
  }
  return needed;
}

void leave_device(Residences& residences, SharedBackups& backups,
                  std::span<const ResidencePtr> asleep) noexcept try {
  if (asleep.empty()) return;
  const Residences::Tables tables = tables_of(asleep);
  // Others unmap their idle imports, and one that has the backup pinned may begin to save.
  residences.await_others(residences.nudge(tables), kNudgeWait);
  // From here on it watches for the death of the last process that is awake.
  residences.poke();
  save_unless_awake(backups, asleep);
  if (std::ranges::none_of(asleep, &Residence::is_saved)) return;
  // The memory is free once every sleeper has closed its descriptor.
  const Residences::Changes changes = residences.nudge(tables);
  for (const ResidencePtr& one : asleep) one->follow();
  residences.await_others(changes, kNudgeWait);
} catch (const std::exception& error) {
  residences.report_unsaved(error);
}

SharedBackups::Restored bring_back(Residences& residences, SharedBackups& backups,
                                   std::vector<ResidencePtr> rest, size_t also_needed) {
  SharedBackups::Restored all;
  const Residences::Tables tables = tables_of(rest);
  const Time began = Clock::now();
  Time poked_at = Time::min();
  Stillness stillness;
  while (true) {
    std::erase_if(rest, [&](const ResidencePtr& one) {
      std::optional<Residence::Waking> waking = one->try_wake();
      if (waking) all.wakings.push_back(std::move(*waking));
      return waking.has_value();
    });
    if (rest.empty()) break;
    const bool defers = Clock::now() - began < HeadStart::kLength;
    if (const std::vector<ResidencePtr> ours = ours_to_copy(rest, /*saved=*/true, defers);
        !ours.empty()) {
      // The next round finds these resident, and has a Waking of its own for each.
      SharedBackups::Restored restored = backups.restore(ours, also_needed);
      if (restored.needed > 0) return {{}, restored.needed};
      std::ranges::move(restored.wakings, std::back_inserter(all.wakings));
      if (!restored.wakings.empty()) continue;
    }
    // Another process has restored some, and only the follower asks for their memory.
    if (Clock::now() >= poked_at + kPokingStep &&
        !std::ranges::all_of(rest, &Residence::is_saved)) {
      residences.poke();
      poked_at = Clock::now();
    }
    if (stillness.of(rest) >= kWakePatience) throw wake_timed_out(rest[0]->region());
    if (!back_off_unless_interrupted(began)) throw Interrupted();
  }
  // Once the program has the memory, the backup is out of date. So the sleepers get it first.
  if (std::ranges::any_of(all.wakings, [](const Residence::Waking& one) {
        return one.residence()->state().phase == ResidenceState::kRestored;
      })) {
    residences.await_others(residences.nudge(tables), kHandoverWait);
  }
  return all;
}

}  // namespace ipcrc
