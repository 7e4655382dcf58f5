#include "ipc/holder/imports.h"

#include "memory/classic_memory.h"
#include "memory/mapped_memory.h"
#include "memory/range_map.h"

namespace ipcrc {

Import::Import(Driver& driver, const ExtentRecord& record, Range arena, Address start,
               std::shared_ptr<Reservation> mirror)
    : driver_(driver),
      record_{.id = record.id, .range = record.range, .is_classic = record.is_classic},
      arena_(arena),
      start_(start),
      mirror_(std::move(mirror)),
      extent_({to_local(record.range.start), record.range.size}) {}

bool Import::try_wake() {
  std::optional<Residence::Waking> waking = residence_->try_wake();
  if (!waking) return false;
  extent_.back(waking->backing());
  waking->commit();
  asleep_.store(false, std::memory_order_release);
  return true;
}

bool ImportCache::covers(std::span<const std::shared_ptr<Import>> imports, const BlockRef& block) {
  Layout layout;
  Address reached = block.range.start;
  for (const auto& import : imports) {
    if (import->arena_ != block.arena || import->driver_.uuid() != block.device ||
        !import->range().contains({reached, 1})) {
      return false;
    }
    reached = import->range().end();
    layout.add(import->id());
  }
  return reached >= block.range.end() && layout == block.layout;
}

ImportList ImportCache::cached(Range range) {
  std::lock_guard lock(mutex_);
  ImportList imports;
  for_each_overlapping(imports_, range, [&](const auto& import) { imports.push_back(import); });
  return imports;
}

std::shared_ptr<Import> ImportCache::find_single(const BlockRef& block) {
  std::lock_guard lock(mutex_);
  const auto entry = first_reaching(imports_, block.range.start);
  return entry != imports_.end() && covers({&entry->second, 1}, block) ? entry->second : nullptr;
}

std::shared_ptr<Import> ImportCache::add(Driver& driver, Range arena, const ExtentRecord& record,
                                         Descriptor file, std::shared_ptr<ResidenceTable> table,
                                         DescriptorBudget budget) {
  if (!arena.contains(record.range)) throw bad_message("drew an extent from outside its arena");
  std::lock_guard lock(mutex_);
  const auto mirror = mirror_of(driver, arena);
  if (auto same = find_or_make_room(record)) return same;
  auto import = std::make_shared<Import>(driver, record, arena, mirror->range().start, mirror);
  if (record.entry == ExtentRecord::kNoEntry || !table) {
    import->extent_.back(import_backing(driver, std::move(file), budget));
  } else {
    const bool follows = table->has_seat();
    import->residence_ =
        Residence::join(std::move(table), record.entry, record.id, record.range.size, driver);
    import->residence_->offer({std::move(file), record.edition}, budget);
    if (!import->try_wake()) {
      if (!follows) throw asleep_everywhere(import->residence_->region());
      import->residence_->fall_asleep(nullptr, {});
      import->asleep_ = true;
    }
    if (!follows) import->residence_.reset();
  }
  return imports_[record.range.start] = std::move(import);
}

std::shared_ptr<Import> ImportCache::find_or_make_room(const ExtentRecord& record) {
  const auto same = imports_.find(record.range.start);
  if (same != imports_.end() && same->second->id() == record.id) return same->second;
  // The owner has released these, though its Forget may still be on its way.
  unmap_if(record.range, [](const auto&) { return true; });
  return nullptr;
}

std::shared_ptr<Import> ImportCache::add_classic(Driver& driver, Driver& user, Range arena,
                                                 const ExtentRecord& record) {
  if (record.range != arena) throw bad_message("drew a classic extent that is not its arena");
  if (user.classic() == nullptr) throw classic_needs_context();
  std::unique_lock lock(mutex_);
  if (auto same = find_or_make_room(record)) return same;
  // The open may wait for running kernels, and the service thread needs the lock.
  lock.unlock();
  std::unique_ptr<ClassicBacking> backing;
  try {
    backing = ClassicBacking::open(*user.classic(), record.handle);
  } catch (const std::runtime_error& error) {
    // The caller looks whether that is because the owner has just ended.
    throw classic_refused(error.what());
  }
  auto import = std::make_shared<Import>(driver, record, arena, backing->start(), nullptr);
  import->opener_ = &user;
  import->extent_.back(std::move(backing));
  lock.lock();
  // Another thread may have been quicker. The driver counts the opens of a handle.
  if (auto same = find_or_make_room(record)) return same;
  return imports_[record.range.start] = std::move(import);
}

std::shared_ptr<Reservation> ImportCache::mirror_of(Driver& driver, Range arena) {
  std::erase_if(mirrors_, [](const auto& entry) { return entry.second.expired(); });
  std::shared_ptr<Reservation> mirror = mirrors_[arena].lock();
  if (!mirror) {
    mirrors_[arena] = mirror = Reservation::make(driver, arena.size, driver.granularity());
  }
  if (!mirror) {
    throw ShareError(ShareError::Kind::kOther,
                     "this process could not reserve " + format_size(arena.size) +
                         " of addresses for a peer's memory. Raise `ulimit -v`.");
  }
  return mirror;
}

std::vector<ExportableExtent> ImportCache::exportable_extents(const ImportList& imports) {
  std::vector<ExportableExtent> extents;
  for (const auto& import : imports) {
    const auto hand_over = [self = shared_from_this(), import] {
      if (import->is_classic()) throw classic_owner_gone();
      std::lock_guard lock(self->mutex_);
      Residence::Handover handover;
      if (import->residence_) {
        handover = import->residence_->hand_over();
      } else if (const std::shared_ptr<Backing>& backing = import->extent_.backing()) {
        handover.file = backing->export_file();
      }
      if (handover.file || import->is_asleep()) return handover;
      throw ShareError(ShareError::Kind::kPeerGone,
                       "this block's owner has ended, and the process that sent it on had no "
                       "descriptor to spare for it. Raise `ulimit -n` there, or send a clone.");
    };
    extents.push_back({import->record_, import->residence_, hand_over});
  }
  return extents;
}

template <class Wanted>
void ImportCache::unmap_if(Range range, Wanted wanted) {
  auto entry = first_reaching(imports_, range.start);
  while (entry != imports_.end() && entry->first < range.end()) {
    if (wanted(entry->second)) {
      entry->second->extent_.unback();
      entry = imports_.erase(entry);
    } else {
      ++entry;
    }
  }
}

void ImportCache::forget(const ExtentRecord& record) {
  std::lock_guard lock(mutex_);
  unmap_if(record.range, [&](const auto& import) { return import->id() == record.id; });
}

void ImportCache::release_idle(Range range) {
  std::lock_guard lock(mutex_);
  // use_count() is reliable: a new reference is made only under the lock, or from another one.
  unmap_if(range, [](const auto& import) { return import.use_count() == 1; });
}

void ImportCache::release_idle_of_sleepers(Range range) {
  std::lock_guard lock(mutex_);
  unmap_if(range, [](const auto& import) {
    return import.use_count() == 1 && import->residence_ && import->residence_->has_sleepers();
  });
}

size_t ImportCache::bytes(const Driver& driver, bool asleep) {
  std::lock_guard lock(mutex_);
  size_t bytes = 0;
  for (const auto& [address, import] : imports_) {
    if (&import->driver_ == &driver && import->is_asleep() == asleep) bytes += import->range().size;
  }
  return bytes;
}

void ImportCache::put_to_sleep(Import& import, Range kept) {
  std::lock_guard lock(mutex_);
  import.asleep_ = true;
  import.residence_->fall_asleep(import.extent_.unback(), kept);
}

bool ImportCache::try_wake(Import& import) {
  std::lock_guard lock(mutex_);
  return !import.is_asleep() || import.try_wake();
}

}  // namespace ipcrc
