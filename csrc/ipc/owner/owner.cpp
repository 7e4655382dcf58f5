#include "ipc/owner/owner.h"

#include "heap/heap.h"
#include "os/event_loop.h"

namespace ipcrc {

Owner::Owner(const Peer& self, Residences& residences)
    : self_(self),
      ledger_file_(Ledger::create_file()),
      ledger_(ledger_file_),
      exports_(residences) {}

const Driver& Owner::Record::driver() const {
  return Heap::of(range.start)->driver();
}

std::optional<BlockRef> Owner::issue(Range bytes, CreditId credit, Terms terms) {
  std::lock_guard lock(mutex_);
  const std::optional<BlockView> view = Heap::view(bytes.start);
  if (!view || !view->range.contains(bytes)) return std::nullopt;
  if (view->sleep != Sleep::kAwake) throw asleep_here(view->region->tag);
  Slot slot = view->slot;
  if (slot == kNoSlot) {
    slot = take_slot();
    if (!Heap::set_slot(view->range.start, slot)) {
      free_slots_.push_back(slot);
      throw asleep_here(view->region->tag);
    }
    records_[slot] = {view->range, records_[slot].generation, false, 0, terms.sent};
  }
  Record& record = records_[slot];
  credits_.add(credit, {slot, self_.name}, terms);
  record.reads += terms.reads;
  ++own_credits_;
  return BlockRef{{self_, slot, record.generation},
                  record.driver().uuid(),
                  view->arena,
                  view->range,
                  view->layout};
}

Slot Owner::take_slot() {
  if (free_slots_.empty()) {
    if (records_.size() == kMostSlots) {
      throw ShareError(ShareError::Kind::kOther,
                       "this process shares " + std::to_string(kMostSlots) +
                           " blocks, which is the limit. Free some, or pack them into fewer.");
    }
    records_.emplace_back();
    return records_.size() - 1;
  }
  const Slot slot = free_slots_.back();
  free_slots_.pop_back();
  return slot;
}

void Owner::entered_limbo(Slot slot) {
  std::lock_guard lock(mutex_);
  Record& record = records_[slot];
  record.in_limbo = true;
  limbo_bytes_[&record.driver()] += record.range.size;
  candidates_.push_back(slot);
  read_tables();
  retire_candidates();
}

Descriptor Owner::admit(const Peer& peer, pid_t pid, std::shared_ptr<const ProcessWatch> watch) {
  Descriptor file = HolderTable::create_file();
  std::unique_ptr<Registration> holder(
      new Registration{peer, pid, std::move(watch), HolderTable(file)});
  std::lock_guard lock(mutex_);
  holders_.push_back(std::move(holder));
  return file;
}

bool Owner::is_current(const BlockId& block) const {
  return block.owner == self_ && block.slot < records_.size() &&
         records_[block.slot].range.size != 0 &&
         records_[block.slot].generation == block.generation;
}

const Owner::Record& Owner::record_of(const BlockRef& block) const {
  if (!is_current(block.id)) throw stale_message(block);
  const Record& record = records_[block.id.slot];
  if (record.range != block.range || record.driver().uuid() != block.device) {
    throw bad_message("does not match its block");
  }
  return record;
}

void Owner::validate(const BlockRef& block, bool may_sleep) {
  std::lock_guard lock(mutex_);
  const BlockView view = Heap::view(record_of(block).range.start).value();
  if (view.sleep != Sleep::kAwake && !may_sleep) throw own_block_asleep(view.region->tag);
}

std::vector<ExportableExtent> Owner::exportable_extents(const BlockRef& block) {
  std::lock_guard lock(mutex_);
  return exports_.under(record_of(block).range);
}

// Returns whether any table had changed.
bool Owner::read_tables() {
  const size_t candidates_before = candidates_.size();
  bool dirty = false;
  for (const auto& holder : holders_) {
    holder->table.releases().take_all([this](Slot slot) { candidates_.push_back(slot); });
    dirty |= holder->table.take_dirty();
    holder->table.spends().take_all([this](Spend spend) { spends_.push_back(spend); });
  }
  // A credit is written before its message is sent, and so before any spend of it. With the
  // forwards taken after the spends, a spend of an unknown credit is one of a used-up credit.
  const bool forwarded = take_forwards();
  const bool changed =
      dirty || forwarded || !spends_.empty() || candidates_.size() > candidates_before;
  for (const Spend spend : spends_) apply(spend);
  spends_.clear();
  for (const CreditId credit : credits_.expired()) apply({credit, Spend::kAll});
  if (dirty) make_all_candidates();
  return changed;
}

bool Owner::take_forwards() {
  bool any = false;
  for (const auto& holder : holders_) {
    holder->table.forwards().take_all([&](Forward forward) {
      any = true;
      if (!is_current({self_, forward.slot, forward.generation}) || forward.reads == 0) return;
      const Terms terms{forward.reads, Duration(std::max<int64_t>(forward.ttl, 0))};
      if (credits_.add(forward.credit, {forward.slot, holder->peer.name}, terms)) {
        records_[forward.slot].reads += forward.reads;
        forwarded_reads_[{forward.slot, holder->peer.name}] += forward.reads;
      }
    });
  }
  return any;
}

void Owner::apply(Spend spend) {
  credits_.spend(spend, [&](const auto& credit, uint32_t taken) {
    const Subject subject = credit.subject;
    if ((records_[subject.slot].reads -= taken) == 0) candidates_.push_back(subject.slot);
    if (subject.sender == self_.name) {
      own_credits_ -= credit.reads == 0;
      return;
    }
    const std::pair forwards(subject.slot, subject.sender);
    if ((forwarded_reads_[forwards] -= taken) == 0) forwarded_reads_.erase(forwards);
    for (const auto& holder : holders_) {
      // A forwarder that misses an echo only keeps its mappings longer.
      if (holder->peer.name != subject.sender) continue;
      std::ignore = holder->table.echoes().push({spend.credit, taken});
    }
  });
}

void Owner::reap_holders(bool only_if_hung_up) {
  const auto dead = std::partition(holders_.begin(), holders_.end(), [&](const auto& holder) {
    return (only_if_hung_up && !holder->watch->hung_up()) || !holder->watch->gone();
  });
  if (dead == holders_.end()) return;
  // Only now are their tables final.
  read_tables();
  holders_.erase(dead, holders_.end());
  // Not only the marked slots: a holder may have died between unmarking and queuing a release.
  make_all_candidates();
}

void Owner::make_all_candidates() {
  for (Slot slot = 0; slot < records_.size(); ++slot) {
    if (records_[slot].in_limbo) candidates_.push_back(slot);
  }
}

void Owner::retire_candidates() {
  while (!candidates_.empty()) {
    const Slot slot = candidates_.back();
    candidates_.pop_back();
    if (slot < records_.size() && records_[slot].in_limbo) try_to_retire(slot);
  }
}

void Owner::try_to_retire(Slot slot) {
  Record& record = records_[slot];
  if (record.reads != 0 || is_marked(slot)) return;
  ledger_.begin_closing(slot, record.generation);
  // Read the marks before the credits: a forwarder writes its credit before it unmarks.
  const bool marked = is_marked(slot);
  take_forwards();
  if (marked || record.reads != 0) return ledger_.reopen(slot, record.generation);
  // Whoever vetoes has marked the slot, and will queue a release when it unmarks.
  if (!ledger_.finish_closing(slot, record.generation)) return;
  ++record.generation;
  limbo_bytes_[&record.driver()] -= record.range.size;
  const Range range = std::exchange(record.range, {});
  record.in_limbo = false;
  Heap::end_limbo(range.start);
  free_slots_.push_back(slot);
}

bool Owner::is_marked(Slot slot) const {
  return std::any_of(holders_.begin(), holders_.end(),
                     [slot](const auto& holder) { return holder->table.marked(slot); });
}

void Owner::catch_up() {
  std::lock_guard lock(mutex_);
  read_tables();
  retire_candidates();
}

void Owner::refresh() {
  reap_holders(false);
  read_tables();
  retire_candidates();
}

void Owner::collect() {
  std::lock_guard lock(mutex_);
  refresh();
}

bool Owner::has_dying_holder() {
  std::lock_guard lock(mutex_);
  return std::any_of(holders_.begin(), holders_.end(), [](const auto& holder) {
    return holder->watch->hung_up() && !holder->watch->outlived();
  });
}

Time Owner::tick() {
  std::lock_guard lock(mutex_);
  reap_holders(true);
  // Poll while the tables keep changing, which spares the holders a system call for each Doorbell.
  bool poll = read_tables();
  retire_candidates();
  Time due = credits_.next_expiry();
  for (const auto& holder : holders_) {
    if (holder->watch->hung_up()) {
      due = std::min(due, holder->watch->next_poll());
    } else {
      poll = poll || !holder->table.arm_doorbell();
    }
  }
  return poll ? Clock::now() + EventLoop::kPollStep : due;
}

void Owner::spend(Spend spend) {
  std::lock_guard lock(mutex_);
  spends_.push_back(spend);
  read_tables();
  retire_candidates();
}

void Owner::redeem(CreditId credit) {
  std::lock_guard lock(mutex_);
  read_tables();
  if (credits_.find(credit) == nullptr) throw no_reads_left();
  apply({credit, 1});
}

size_t Owner::revoke_older_than(Duration age) {
  std::lock_guard lock(mutex_);
  read_tables();
  const std::vector<CreditId> old = credits_.older_than(age);
  for (const CreditId credit : old) apply({credit, Spend::kAll});
  retire_candidates();
  return old.size();
}

uint64_t Owner::count_references(Slot slot) const {
  const Record& record = records_[slot];
  uint64_t others = 0;
  bool own = !record.in_limbo;
  for (const auto& holder : holders_) {
    if (!holder->table.marked(slot)) continue;
    own |= holder->peer == self_;
    others += holder->peer != self_;
  }
  return own + others + record.reads;
}

uint64_t Owner::references(Slot slot) {
  std::lock_guard lock(mutex_);
  refresh();
  return count_references(slot);
}

References Owner::inquire(const Inquire& inquiry) {
  std::lock_guard lock(mutex_);
  refresh();
  if (!is_current(inquiry.block)) return {};
  const auto slot = static_cast<Slot>(inquiry.block.slot);
  const auto* credit = credits_.find(inquiry.credit);
  References answer{count_references(slot), credit ? credit->reads : 0, 0};
  for (const auto& holder : holders_) {
    const bool forwarder = holder->peer == inquiry.sender && holder->peer != self_;
    answer.unreleased += !forwarder && holder->table.marked(slot);
  }
  // After the marks, as in try_to_retire().
  take_forwards();
  for (auto entry = forwarded_reads_.lower_bound({slot, 0});
       entry != forwarded_reads_.end() && entry->first.first == slot; ++entry) {
    if (entry->first.second != inquiry.sender.name) answer.sent_on += entry->second;
  }
  return answer;
}

std::vector<SharedBlock> Owner::shared_blocks() {
  std::lock_guard lock(mutex_);
  refresh();
  const Time now = Clock::now();
  std::vector<SharedBlock> blocks;
  for (Slot slot = 0; slot < records_.size(); ++slot) {
    const Record& record = records_[slot];
    if (record.range.size == 0) continue;
    std::vector<int64_t> pids;
    for (const auto& holder : holders_) {
      if (holder->table.marked(slot)) pids.push_back(holder->pid_to_show());
    }
    std::sort(pids.begin(), pids.end());
    const BlockView view = Heap::view(record.range.start).value();
    blocks.push_back({view.requested, &record.driver(), std::move(pids), record.reads,
                      record.in_limbo != 0, now - record.shared_at});
  }
  return blocks;
}

void Owner::add_to(UsageSummary& summary) {
  using Kind = UsageSummary::Kind;
  std::lock_guard lock(mutex_);
  refresh();
  for (Slot slot = 0; slot < records_.size(); ++slot) {
    const Record& record = records_[slot];
    if (record.range.size == 0) continue;
    const auto count = [&](Kind kind, int64_t pid = 0) -> UsageSummary::Row& {
      UsageSummary::Row& row = summary.row(kind, record.driver(), pid);
      row.add(record.range.size, record.in_limbo);
      return row;
    };
    count(Kind::kOwned);
    // The kUnopened row has each block's bytes once, but counts messages, in the loop below.
    if (record.reads > 0) --count(Kind::kUnopened).count;
    for (const auto& holder : holders_) {
      if (holder->table.marked(slot)) count(Kind::kHolder, holder->pid_to_show());
    }
  }
  const Time now = Clock::now();
  for (const auto& [id, credit] : credits_.all()) {
    UsageSummary::Row& row = summary.row(Kind::kUnopened, records_[credit.subject.slot].driver());
    ++row.count;
    row.note_age(now - credit.sent);
  }
}

size_t Owner::limbo_bytes(const Driver& driver) {
  std::lock_guard lock(mutex_);
  return limbo_bytes_[&driver];
}

size_t Owner::unopened() {
  std::lock_guard lock(mutex_);
  read_tables();
  retire_candidates();
  return own_credits_;
}

}  // namespace ipcrc
