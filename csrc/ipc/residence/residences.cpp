#include "ipc/residence/residences.h"

#include "ipc/transport/survey.h"
#include "os/interrupt.h"
#include "os/report.h"

namespace ipcrc {
namespace {

// How often a sleeper looks whether the last process that was awake has died.
constexpr Duration kFollowingStep = std::chrono::milliseconds(50);
constexpr Duration kStepAfterFailure = std::chrono::seconds(2);
// A peer answers in microseconds. Another is asked after this long, and this one again later.
constexpr Duration kRecallWait = std::chrono::milliseconds(250);

// The result may have the last pointers, so it must not be destroyed under the table's lock.
std::vector<ResidencePtr> residences_in(ResidenceTable& table) {
  std::vector<ResidencePtr> all;
  std::lock_guard lock(table.mutex);
  all.reserve(table.residences.size());
  for (const auto& [index, listed] : table.residences) {
    if (ResidencePtr alive = listed.second.lock()) all.push_back(std::move(alive));
  }
  return all;
}

}  // namespace

size_t backup_bytes_of(const std::vector<ResidencePtr>& residences) {
  std::map<const ResidenceTable*, std::map<uint32_t, Peer>> others;
  size_t bytes = 0;
  for (const ResidencePtr& one : residences) {
    const size_t filled = one->filled_pages().size;
    if (filled == 0) continue;
    const auto [alive, is_new] = others.try_emplace(one->table().get());
    if (is_new) alive->second = one->table()->others();
    if (!alive->second.contains(one->saver())) bytes += filled;
  }
  return bytes;
}

std::map<Driver*, std::vector<ResidencePtr>> by_device(std::span<const ResidencePtr> residences) {
  std::map<Driver*, std::vector<ResidencePtr>> groups;
  for (const ResidencePtr& one : residences) groups[&one->driver()].push_back(one);
  return groups;
}

Residences::Tables tables_of(std::span<const ResidencePtr> residences) {
  Residences::Tables tables;
  for (const ResidencePtr& residence : residences) tables.insert(residence->table());
  return tables;
}

Residences::Residences(Endpoint& endpoint, Duties duties)
    : endpoint_(endpoint),
      duties_(std::move(duties)),
      follower_("ipcrc-follower", [this] { return follow(); }) {}

Residences::TablePtr Residences::own_table() try {
  std::lock_guard lock(mutex_);
  if (!own_table_) {
    tables_[endpoint_.self.name] = own_table_ = std::make_shared<ResidenceTable>(endpoint_.self);
  }
  return own_table_;
} catch (const std::system_error&) {
  return nullptr;
}

Residences::TablePtr Residences::find_table(uint64_t owner) {
  std::lock_guard lock(mutex_);
  const auto found = tables_.find(owner);
  return found == tables_.end() ? nullptr : found->second.lock();
}

Residences::TablePtr Residences::open_table(uint64_t owner, Descriptor file) {
  std::lock_guard lock(mutex_);
  std::erase_if(tables_, [](const auto& entry) { return entry.second.expired(); });
  if (const auto found = tables_.find(owner); found != tables_.end()) {
    if (TablePtr table = found->second.lock()) return table;
  }
  // Each keeps a descriptor, and a loader may have tensors from any number of ended workers.
  const bool may_stay = tables_.size() < descriptor_limit() / 16;
  auto table = std::make_shared<ResidenceTable>(endpoint_.self, owner, std::move(file), may_stay);
  if (table->has_seat()) tables_[owner] = table;
  return table;
}

std::vector<Residences::TablePtr> Residences::all_tables() {
  std::vector<TablePtr> all;
  std::lock_guard lock(mutex_);
  for (const auto& [owner, table] : tables_) {
    if (TablePtr alive = table.lock()) all.push_back(std::move(alive));
  }
  return all;
}

std::vector<ResidencePtr> Residences::all() {
  std::vector<ResidencePtr> all;
  for (const TablePtr& table : all_tables()) {
    std::ranges::move(residences_in(*table), std::back_inserter(all));
  }
  return all;
}

void Residences::await_round(Duration patience) {
  const Time began = Clock::now(), deadline = began + patience;
  const uint64_t ended = round_up(half_rounds_.load(), 2) + 2;
  poke();
  while (half_rounds_.load() < ended && Clock::now() < deadline &&
         back_off_unless_interrupted(began)) {
  }
}

void Residences::report_unsaved(const std::exception& error) noexcept try {
  std::lock_guard lock(mutex_);
  if (std::exchange(last_failure_, error.what()) == error.what()) return;
  report("shared memory is asleep everywhere, and stays on its device for now: " + last_failure_);
} catch (const std::bad_alloc&) {
}

Residences::Changes Residences::nudge(const Tables& tables) {
  Changes changes;
  std::set<uint64_t> names;
  for (const TablePtr& table : tables) {
    changes[table] = table->count_change();
    for (const auto& [seat, peer] : table->others()) names.insert(peer.name);
  }
  for (const uint64_t name : names) {
    try {
      if (const PacketSocket socket = endpoint_.rendezvous.connect({name, 0, 0}))
        socket.send(Packet(Nudge{}));
    } catch (const std::exception&) {
      // A sleeper that is not reached finds the change when it polls.
    }
  }
  return changes;
}

void Residences::await_others(const Changes& changes, Duration patience) {
  const Time began = Clock::now(), deadline = began + patience;
  for (const auto& entry : changes) {
    const TablePtr& table = entry.first;
    const auto lags = [&](const auto& other) { return table->seen_by(other.first) < entry.second; };
    while (std::ranges::any_of(table->others(), lags)) {
      if (Clock::now() >= deadline || !back_off_unless_interrupted(began)) return;
    }
  }
}

Packet Residences::answer(const Recall& recall) {
  std::vector<ResidencePtr> asked(recall.entries.size());
  if (const TablePtr table = find_table(recall.owner)) {
    std::lock_guard lock(table->mutex);
    for (size_t i = 0; i < asked.size(); ++i) {
      const auto listed = table->residences.find(recall.entries[i]);
      if (listed != table->residences.end()) asked[i] = listed->second.second.lock();
    }
  }
  Recalled recalled;
  std::vector<Descriptor> files;
  for (size_t i = 0; i < asked.size(); ++i) {
    Residence::Handover handover = asked[i] ? asked[i]->hand_over() : Residence::Handover();
    recalled.editions[i] = handover.file ? handover.edition : ExtentRecord::kNoFile;
    if (handover.file) files.push_back(std::move(handover.file));
  }
  Packet packet(recalled);
  packet.files = std::move(files);
  return packet;
}

Time Residences::follow() {
  ++half_rounds_;
  bool sleeps = false, failed = false;
  for (const TablePtr& table : all_tables()) {
    const uint64_t changes = table->changes();
    try {
      if (changes != table->seen_by(table->seat())) duties_.release_idle();
      sleeps |= follow(table);
    } catch (const std::exception& error) {
      failed = true;
      report_unsaved(error);
    }
    table->note_seen(changes);
  }
  std::erase_if(head_starts_, [this](const auto& entry) { return !find_table(entry.first); });
  ++half_rounds_;
  return failed   ? Clock::now() + kStepAfterFailure
         : sleeps ? Clock::now() + kFollowingStep
                  : kNever;
}

// Returns whether any of its extents is asleep here.
bool Residences::follow(const TablePtr& table) {
  std::vector<ResidencePtr> lacking, sleeping;
  for (const ResidencePtr& residence : residences_in(*table)) {
    if (residence->follow()) lacking.push_back(residence);
    if (residence->is_asleep()) sleeping.push_back(residence);
  }
  if (!lacking.empty()) recall(*table, std::move(lacking));
  save_abandoned(table, sleeping);
  return !sleeping.empty();
}

void Residences::recall(ResidenceTable& table, std::vector<ResidencePtr> lacking) {
  // Those who are awake, or are about to be, are the most likely to have the memory.
  std::vector<std::pair<uint32_t, Peer>> peers;
  std::ranges::copy(table.others(), std::back_inserter(peers));
  std::ranges::partition(peers, [&](const auto& one) {
    return lacking[0]->is_awake_in(one.first) || lacking[0]->saver() == one.first;
  });
  for (const auto& [seat, peer] : peers) {
    try {
      for (size_t first = 0; first < lacking.size(); first += kExtentsInAPacket) {
        const auto batch =
            std::span(lacking).subspan(first, std::min(kExtentsInAPacket, lacking.size() - first));
        Recall request{table.owner(), {}};
        request.entries.fill(ResidenceTable::kEntries);
        std::ranges::transform(batch, request.entries.begin(), &Residence::index);
        Packet answer = ask_once(endpoint_.rendezvous, peer, Packet(request), kRecallWait);
        const Recalled recalled = answer.as<Recalled>();
        for (size_t i = 0, file = 0; i < batch.size(); ++i) {
          if (recalled.editions[i] == ExtentRecord::kNoFile) continue;
          batch[i]->offer({answer.take_file(file++), recalled.editions[i]},
                          DescriptorBudget::kNeeded);
        }
      }
    } catch (const ShareError&) {
      // It has died, is stopped, or is another user's.
    }
    std::erase_if(lacking, [](const ResidencePtr& one) { return one->can_hand_over(); });
    if (lacking.empty()) return;
  }
  // Finds out whether nobody has them any more.
  for (const ResidencePtr& residence : lacking) residence->try_work();
}

// A process that has just fallen asleep saves by itself, unless one with the backup pinned is
// quicker. So the others save only what has been left for a while.
void Residences::save_abandoned(const TablePtr& table, std::span<const ResidencePtr> sleeping) {
  std::vector<ResidencePtr> unsaved;
  std::ranges::copy_if(sleeping, std::back_inserter(unsaved), [&](const ResidencePtr& one) {
    return !one->is_saved() && !one->driver().is_absent() && !table->forbids_saving() &&
           one->use_by_others() == Residence::Use::kNone;
  });
  if (unsaved.empty()) return void(head_starts_.erase(table->owner()));
  const Time now = Clock::now();
  HeadStart& head_start = head_starts_.try_emplace(table->owner(), now).first->second;
  if (head_start.lasts(std::ranges::count_if(sleeping, &Residence::is_saved), now)) {
    std::erase_if(unsaved, [](const ResidencePtr& one) { return !one->is_pinned(); });
  }
  if (unsaved.empty() || !duties_.save(unsaved)) return;
  head_starts_.erase(table->owner());
  nudge({table});
  poke();
}

}  // namespace ipcrc
