#include "ipc/residence/residence.h"

#include <unistd.h>

#include <cstring>

namespace ipcrc {
namespace {

size_t page_size() {
  return static_cast<size_t>(::getpagesize());
}

// In one word, so that a death can't tear it.
uint64_t pack_pages(Range pages) {
  return pages.start / page_size() << 32 | pages.size / page_size();
}

Range unpack_pages(uint64_t packed) {
  return {(packed >> 32) * page_size(), (packed & UINT32_MAX) * page_size()};
}

Range pages_around(Range bytes) {
  const Address start = bytes.start / page_size() * page_size();
  return {start, round_up(bytes.end(), page_size()) - start};
}

}  // namespace

Residence::Residence(std::shared_ptr<ResidenceTable> table, uint32_t index, ExtentId id,
                     size_t size, Driver& driver, Supply* supply)
    : table_(std::move(table)),
      index_(index),
      id_(id),
      size_(size),
      driver_(driver),
      supply_(supply) {}

ResidencePtr Residence::add(std::shared_ptr<ResidenceTable> table, const Extent& extent,
                            std::string_view region, Supply& supply) {
  const std::optional<uint32_t> index = table->add_entry(extent.id(), region);
  if (!index) return nullptr;
  const ResidencePtr added(
      new Residence(table, *index, extent.id(), extent.range().size, supply.driver(), &supply));
  std::lock_guard lock(table->mutex);
  table->residences[*index] = {added.get(), added};
  if (!added->locks().try_lock(added->bytes_for(Flag::kAwake))) return nullptr;
  added->show_awake(added->awake_ = true);
  added->mapped_ = extent.backing();
  return added;
}

ResidencePtr Residence::join(std::shared_ptr<ResidenceTable> table, uint64_t index, ExtentId id,
                             size_t size, Driver& driver) {
  if (index >= ResidenceTable::kEntries || table->entry(index).id.load() != id) {
    throw bad_message("drew an extent that its owner does not list");
  }
  ResidencePtr earlier;
  const ResidencePtr joined(new Residence(table, index, id, size, driver, nullptr));
  std::lock_guard lock(table->mutex);
  if (const auto known = table->residences.find(index); known != table->residences.end()) {
    earlier = known->second.second.lock();
    if (earlier && earlier->id_ == id) return earlier;
    // Locks are the process's, so those of one that is just being destroyed would be taken for
    // ours.
    const_cast<Residence*>(known->second.first)->unlock_all();
  }
  table->residences[index] = {joined.get(), joined};
  return joined;
}

Residence::~Residence() {
  std::unique_lock lock(table_->mutex);
  const auto listed = table_->residences.find(index_);
  if (listed == table_->residences.end() || listed->second.first != this) return;
  table_->residences.erase(listed);
  try {
    // Otherwise it is the last process to leave that frees the backup.
    if (backup_offset() != 0 && entry().id.load() == id_ &&
        (retired_ || (locks().try_lock(bytes_for(Flag::kAwake), ByteLocks::Mode::kExclusive) &&
                      !locks().find_other(bytes_for(Flag::kAsleep))))) {
      free_backup();
    }
  } catch (const std::exception&) {
    // The backup goes with the table.
  }
  unlock_all();
  lock.unlock();
  if (retired_) table_->remove_entry(index_);
}

void Residence::retire() {
  std::lock_guard lock(table_->mutex);
  retired_ = true;
}

std::string Residence::region() const {
  std::string tag(entry().region, ::strnlen(entry().region, sizeof(entry().region)));
  // A tag that was cut short may end in half a character.
  if (tag.size() == sizeof(entry().region)) std::erase_if(tag, [](char one) { return one & 0x80; });
  return tag;
}

void Residence::note_published(Range part) {
  if (part.size == 0) return;
  Word& published = change().published;
  uint64_t before = published.load();
  while (!published.compare_exchange_weak(
      before, pack_pages(hull(unpack_pages(before), pages_around(part))))) {
  }
}

Residence::Use Residence::use_by_others() const {
  const std::optional<ByteLocks::Lock> found = locks().find_other(bytes_for(Flag::kAwake));
  return !found ? Use::kNone : found->mode == ByteLocks::Mode::kShared ? Use::kAwake : Use::kWork;
}

// Waking and falling asleep

std::optional<Residence::Waking> Residence::try_wake() {
  const ResidencePtr self = shared_from_this();
  std::lock_guard lock(table_->mutex);
  const bool locked = awake_ || wakers_ > 0;
  if (working_ || driver_.is_absent() || (!held_ && mapped_.expired())) return std::nullopt;
  if (!locked && !locks().try_lock(bytes_for(Flag::kAwake))) return std::nullopt;
  // With the lock, the state can't change but from kRestored to kResident.
  std::shared_ptr<Backing> backing = present_backing();
  if (!backing) {
    if (!locked) locks().unlock(bytes_for(Flag::kAwake));
    return std::nullopt;
  }
  ++wakers_;
  return Waking(self, std::move(backing));
}

void Residence::Waking::commit() {
  Residence& self = *residence_;
  std::lock_guard lock(self.table_->mutex);
  uint64_t restored = ResidenceState{self.edition_, ResidenceState::kRestored}.word();
  self.change().state.compare_exchange_strong(
      restored, ResidenceState{self.edition_, ResidenceState::kResident}.word());
  self.show_awake(self.awake_ = true);
  self.mapped_ = backing_;
  if (self.held_ == backing_) self.let_go();
  if (!self.asleep_) return;
  self.unlock_sleeper();
  // Cleared first: a process that falls asleep locks, and then sets it.
  self.change().has_sleepers.store(0);
  if (self.locks().find_other(self.bytes_for(Flag::kAsleep))) self.change().has_sleepers.store(1);
}

Residence::Waking::~Waking() {
  if (!residence_) return;
  Residence& self = *residence_;
  std::lock_guard lock(self.table_->mutex);
  if (--self.wakers_ > 0 || self.awake_) return;
  self.locks().unlock(self.bytes_for(Flag::kAwake));
  // One that was beyond the budget has been used up, if it was mapped.
  if (self.held_ && !self.held_->can_export()) self.let_go();
}

void Residence::fall_asleep(std::shared_ptr<Backing> backing, Range kept) {
  std::lock_guard lock(table_->mutex);
  if (!std::exchange(asleep_, true)) losses_at_sleep_.store(losses());
  if (held_) backing = held_;
  if (backing) hold(std::move(backing), edition_);
  kept_ = hull(kept_, kept);
  locks().try_lock(ResidenceTable::bytes_for_keeping(kept_, index_));
  locks().try_lock(bytes_for(Flag::kAsleep));
  change().has_sleepers.store(1);
  mapped_.reset();
  if (!std::exchange(awake_, false)) return;
  show_awake(false);
  if (wakers_ == 0) locks().unlock(bytes_for(Flag::kAwake));
}

bool Residence::is_asleep() const {
  std::lock_guard lock(table_->mutex);
  return asleep_;
}

Range Residence::kept() const {
  std::lock_guard lock(table_->mutex);
  return kept_;
}

void Residence::show_awake(bool awake) noexcept {
  if (!table_->has_seat()) return;
  Word& word = change().awake[table_->seat() / 64];
  const uint64_t bit = uint64_t{1} << table_->seat() % 64;
  awake ? word.fetch_or(bit) : word.fetch_and(~bit);
}

void Residence::unlock_sleeper() noexcept {
  locks().unlock(ResidenceTable::bytes_for_keeping(std::exchange(kept_, {}), index_));
  losses_at_sleep_.store(UINT64_MAX);
  if (std::exchange(asleep_, false)) locks().unlock(bytes_for(Flag::kAsleep));
}

void Residence::unlock_all() noexcept {
  let_go();
  if (std::exchange(pinned_, false)) locks().unlock(bytes_for(Flag::kHasBackupPinned));
  unlock_sleeper();
  if (std::exchange(awake_, false)) show_awake(false);
  locks().unlock(bytes_for(Flag::kAwake));
}

// The memory

std::shared_ptr<Backing> Residence::present_backing() const {
  const ResidenceState now = state();
  if (now.phase == ResidenceState::kSaved || now.edition != edition_) return nullptr;
  return held_ ? held_ : mapped_.lock();
}

void Residence::hold(std::shared_ptr<Backing> backing, uint64_t edition) {
  if (edition != edition_) let_go();
  held_ = std::move(backing);
  edition_ = edition;
  if (asleep_ && held_->can_export() && !shows_edition_) {
    shows_edition_ = locks().try_lock(ResidenceTable::bytes_for_edition(edition, index_));
  }
}

void Residence::let_go() noexcept {
  if (std::exchange(shows_edition_, false)) {
    locks().unlock(ResidenceTable::bytes_for_edition(edition_, index_));
  }
  held_.reset();
}

bool Residence::can_hand_over() const {
  std::lock_guard lock(table_->mutex);
  const std::shared_ptr<Backing> backing = present_backing();
  return backing && backing->can_export();
}

Residence::Handover Residence::hand_over() const {
  std::lock_guard lock(table_->mutex);
  const std::shared_ptr<Backing> backing = present_backing();
  return {backing ? backing->export_file() : Descriptor(), edition_};
}

void Residence::offer(Handover handover, DescriptorBudget budget) {
  if (!handover.file) return;
  std::lock_guard lock(table_->mutex);
  const ResidenceState now = state();
  if (now.phase == ResidenceState::kSaved || now.edition != handover.edition) return;
  const std::shared_ptr<Backing> present = present_backing();
  if (present && present->can_export()) return;
  std::unique_ptr<Backing> backing = import_backing(driver_, std::move(handover.file), budget);
  wants_descriptor_ = false;
  if (present && !backing->can_export()) return;
  hold(supply_ ? supply_->adopt(std::move(backing), size_) : std::move(backing), handover.edition);
}

void Residence::ask_for_descriptor() {
  std::lock_guard lock(table_->mutex);
  wants_descriptor_ = true;
}

bool Residence::follow() {
  std::lock_guard lock(table_->mutex);
  const std::shared_ptr<Backing> present = present_backing();
  // A descriptor is asked for once, since perhaps nobody has one.
  if (present) return std::exchange(wants_descriptor_, false) && !present->can_export();
  let_go();
  return asleep_ && !is_saved();
}

std::shared_ptr<Backing> Residence::make_backing() {
  return supply_ ? supply_->make_backing(size_) : MappedMemory(driver_).create(size_);
}

// Saving and restoring

std::optional<Residence::Work> Residence::try_work() {
  const ResidencePtr self = shared_from_this();
  std::unique_lock lock(table_->mutex);
  if (!asleep_ || wakers_ > 0 || working_ ||
      !locks().try_lock(bytes_for(Flag::kAwake), ByteLocks::Mode::kExclusive)) {
    return std::nullopt;
  }
  try {
    recover();
  } catch (...) {
    locks().unlock(bytes_for(Flag::kAwake));
    throw;
  }
  working_ = true;
  return Work(self, present_backing());
}

// If all who had the resident memory have died, the backup is all that is left.
void Residence::recover() {
  const ResidenceState now = state();
  if (now.phase == ResidenceState::kSaved || present_backing() || table_->forbids_saving() ||
      locks().find_other(ResidenceTable::bytes_for_edition(now.edition, index_))) {
    return;
  }
  if (now.phase == ResidenceState::kResident) change().losses.fetch_add(1);
  change().state.store(ResidenceState{now.edition, ResidenceState::kSaved}.word());
}

Residence::Work::~Work() {
  if (!residence_) return;
  std::lock_guard lock(residence_->table_->mutex);
  residence_->working_ = false;
  residence_->locks().unlock(residence_->bytes_for(Flag::kAwake));
}

Range Residence::Work::wanted() const {
  Residence& self = *residence_;
  const Range whole = ResidenceTable::bytes_for_keeping({0, self.size_}, self.index_);
  Range others = self.locks().hull_of_others(whole);
  others.start -= whole.start;
  std::lock_guard lock(self.table_->mutex);
  const Range bytes = hull(others, self.kept_);
  if (bytes.size == 0) return {};
  const Range published = overlap(unpack_pages(self.entry().published.load()), {0, self.size_});
  return hull(pages_around(bytes), published);
}

bool Residence::Work::is_undisturbed() const {
  ResidenceTable::Entry& entry = residence_->entry();
  bool died = entry.died_awake.exchange(0) != 0;
  for (Word& seats : entry.awake) died |= seats.exchange(0) != 0;
  return !died && !residence_->locks().find_other(residence_->bytes_for(Flag::kViewsBackup));
}

uint64_t Residence::Work::begin_save(Range pages) {
  Residence& self = *residence_;
  if (pages.size > 0 && self.backup_offset() == 0) {
    self.change().backup.store(self.table_->add_backup(self.size_));
  }
  self.change().filled.store(pack_pages(hull(self.filled_pages(), pages)));
  self.change().saver.store(self.table_->seat());
  return self.change().backup_version.fetch_add(1) + 1;
}

void Residence::Work::commit_save(Range pages) && {
  residence_->change().saved.store(pack_pages(pages));
  if (pages.size == 0) residence_->change().losses.fetch_add(1);
  std::move(*this).call_saved();
}

void Residence::Work::call_saved() && {
  const Work ending(std::move(*this));
  Residence& self = *ending.residence_;
  self.change().state.store(ResidenceState{self.state().edition, ResidenceState::kSaved}.word());
  std::lock_guard lock(self.table_->mutex);
  self.let_go();
}

Residence::Waking Residence::Work::commit_restore(std::shared_ptr<Backing> backing) && {
  Residence& self = *residence_;
  std::lock_guard lock(self.table_->mutex);
  const uint64_t edition = self.state().edition + 1;
  self.hold(backing, edition);
  self.change().state.store(ResidenceState{edition, ResidenceState::kRestored}.word());
  self.locks().try_lock(self.bytes_for(Flag::kAwake));
  self.working_ = false;
  ++self.wakers_;
  return {std::move(residence_), std::move(backing)};
}

// The backup

Range Residence::pages_in(const Word& word) const {
  const uint64_t packed = word.load();
  if (backup_offset() == 0) return {};
  return overlap(unpack_pages(packed), {0, size_});
}

Range Residence::saved_pages() const {
  return pages_in(entry().saved);
}

Range Residence::filled_pages() const {
  return pages_in(entry().filled);
}

void Residence::set_pinned(bool pinned) {
  std::lock_guard lock(table_->mutex);
  if (pinned) locks().try_lock(bytes_for(Flag::kHasBackupPinned));
  if (!pinned) locks().unlock(bytes_for(Flag::kHasBackupPinned));
  pinned_ = pinned;
}

bool Residence::is_pinned() const {
  std::lock_guard lock(table_->mutex);
  return pinned_;
}

bool Residence::is_pinned_by_others() const {
  return locks().find_other(bytes_for(Flag::kHasBackupPinned)).has_value();
}

void Residence::note_view(const ByteLocks& viewer) {
  viewer.try_lock(bytes_for(Flag::kViewsBackup));
  change().backup_version.fetch_add(1);
}

void Residence::drop_backup() {
  std::lock_guard lock(table_->mutex);
  if (awake_ && !pinned_ && !is_pinned_by_others() &&
      !locks().find_other(bytes_for(Flag::kViewsBackup))) {
    free_backup();
  }
}

void Residence::free_backup() noexcept {
  if (backup_offset() == 0) return;
  change().backup_version.fetch_add(1);
  change().saved.store(0);
  table_->free_backup({backup_offset(), size_});
  change().filled.store(0);
}

}  // namespace ipcrc
