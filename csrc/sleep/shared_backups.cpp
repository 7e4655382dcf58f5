#include "sleep/shared_backups.h"

#include <sys/mman.h>
#include <unistd.h>

namespace ipcrc {
namespace {

// A small extent takes longer to map than to copy, so it is mapped while a large one is copied.
std::vector<ResidencePtr> largest_first(std::span<const ResidencePtr> residences) {
  std::vector<ResidencePtr> sorted(residences.begin(), residences.end());
  std::ranges::sort(sorted, std::greater(), &Residence::size);
  return sorted;
}

}  // namespace

struct SharedBackups::Job {
  Job(Residence::Work work, Range pages) : work(std::move(work)), pages(pages) {}

  void map(Driver& driver, std::shared_ptr<Backing> backing) {
    reservation = Reservation::make(driver, work.residence().size(), driver.granularity());
    if (!reservation) throw NoRoom("The addresses for a copy have run out (is `ulimit -v` set?).");
    extent = std::make_unique<Extent>(reservation->range(), std::move(backing));
  }
  BackupSpan span() const {
    return {{extent->range().start + pages.start, pages.size},
            pin->chunk->range().start + (pages.start - pin->pages.start),
            pin->chunk.get()};
  }

  Residence::Work work;
  // What is copied. If that is nothing, it has no pin.
  Range pages;
  Pin* pin = nullptr;
  std::unique_ptr<Reservation> reservation;
  std::unique_ptr<Extent> extent;
  // What the pin has once a save is complete.
  std::vector<Digest> digests;
  uint64_t version = 0;
};

// Returns the chunks that have yet to be pinned.
std::vector<Chunk*> SharedBackups::place_pins(std::span<Job> jobs) {
  std::vector<Chunk*> unpinned;
  for (Job& job : jobs) {
    if (job.pages.size == 0) continue;
    Residence& residence = job.work.residence();
    Pin& pin = *(job.pin = &pins_[residence.weak_from_this()]);
    if (pin.chunk && pin.chunk->is_pinned() && pin.pages.contains(job.pages)) continue;
    pin.chunk.reset();
    pin.pages = hull(pin.pages, job.pages);
    pin.chunk = std::make_unique<Chunk>(chunks_, pin.pages.size, [this, &residence, &pin] {
      return memory_.create_on(residence.table()->locks().file(),
                               residence.backup_offset() + pin.pages.start);
    });
    unpinned.push_back(pin.chunk.get());
    residence.set_pinned(true);
  }
  return unpinned;
}

// Calls `queue` with each job until it returns false, and `finish` once a job's copies are done.
// It queues as far ahead as it can, so the link is busy while extents are mapped.
template <class Queue, class Finish>
void SharedBackups::run(std::span<Job> jobs, Queue queue, Finish finish) {
  ChunkPinning pinning(place_pins(jobs));
  Copier copier = mover_.copier();
  size_t queued = 0, finished = 0;
  for (; queued < jobs.size(); ++queued) {
    Job& job = jobs[queued];
    if (job.pin) pinning.await(*job.pin->chunk);
    if (!queue(job, copier)) break;
    copier.add_point();
    while (finished <= queued && copier.pass_point()) finish(jobs[finished++]);
  }
  while (finished < queued) {
    copier.await_point();
    finish(jobs[finished++]);
  }
}

bool SharedBackups::save(std::span<const ResidencePtr> residences) {
  std::lock_guard lock(mutex_);
  const Captures::Pause pause = heap_.pause_captures();
  if (!pause) return false;
  std::vector<Job> jobs;
  size_t needed = 0;
  bool any = false;
  for (const ResidencePtr& residence : largest_first(residences)) {
    std::optional<Residence::Work> work = residence->try_work();
    // Asked under the lock, since a process that forbids it then maps what is resident.
    if (!work || residence->table()->forbids_saving()) continue;
    if (residence->state().phase == ResidenceState::kRestored) {
      std::move(*work).call_saved();
      any = true;
      continue;
    }
    if (!work->backing() || !work->backing()->can_export()) continue;
    const Range pages = work->wanted(), filled = residence->filled_pages();
    needed += hull(pages, filled).size - filled.size;
    jobs.emplace_back(std::move(*work), pages);
  }
  chunks_.require_room(needed);
  for (Job& job : jobs) job.version = job.work.begin_save(job.pages);

  const auto queue = [this](Job& job, Copier& copier) {
    if (job.pin) queue_save(job, copier);
    return true;
  };
  run(jobs, queue, [](Job& job) {
    job.extent.reset();
    if (job.pin) {
      job.pin->digests = std::move(job.digests);
      job.pin->digested = job.pages;
      job.pin->version = job.version;
    }
    std::move(job.work).commit_save(job.pages);
  });
  return any || !jobs.empty();
}

void SharedBackups::queue_save(Job& job, Copier& copier) {
  job.map(heap_.driver(), job.work.backing());
  Pin& pin = *job.pin;
  Backup::Runs runs{{job.span()}};
  const bool undisturbed = job.work.is_undisturbed();
  if (undisturbed && pin.version + 1 == job.version && pin.digested == job.pages) {
    runs[0].digests = pin.digests;
  }
  for (const BackupSpan& change :
       Backup::find_changes(runs, undisturbed ? mover_.hasher() : nullptr)) {
    copier.copy(change.on_host, change.on_device);
    copied_bytes_.fetch_add(change.on_device.size, std::memory_order_relaxed);
  }
  job.digests = std::move(runs[0].digests);
}

SharedBackups::Restored SharedBackups::restore(std::span<const ResidencePtr> residences,
                                               size_t also_needed) {
  Restored restored;
  std::lock_guard lock(mutex_);
  const Captures::Pause pause = heap_.pause_captures();
  if (!pause) return restored;
  std::vector<Job> jobs;
  size_t needed = also_needed;
  for (const ResidencePtr& residence : largest_first(residences)) {
    std::optional<Residence::Work> work = residence->try_work();
    if (!work || !residence->is_saved()) continue;
    needed += residence->size();
    jobs.emplace_back(std::move(*work), residence->saved_pages());
  }
  if (jobs.empty()) return restored;
  if (needed > heap_.supply().policy().largest && needed > heap_.driver().capacity().free) {
    return {{}, needed};
  }

  restored.wakings.reserve(jobs.size());
  const auto queue = [&](Job& job, Copier& copier) {
    std::shared_ptr<Backing> backing = job.work.residence().make_backing();
    if (!backing) return restored.needed = needed, false;
    job.map(heap_.driver(), std::move(backing));
    if (job.pin) copier.copy(job.span().on_device.start, {job.span().on_host, job.pages.size});
    return true;
  };
  run(jobs, queue, [&](Job& job) {
    restored.wakings.push_back(std::move(job.work).commit_restore(job.extent->unback()));
  });
  return restored;
}

void SharedBackups::unpin(bool awake_too) {
  std::lock_guard lock(mutex_);
  const Captures::Pause pause = heap_.pause_captures();
  for (auto pin = pins_.begin(); pause && pin != pins_.end();) {
    const ResidencePtr residence = pin->first.lock();
    const bool stays = residence && (!awake_too || residence->is_asleep());
    pin = stays ? std::next(pin) : pins_.erase(pin);
    if (residence && !stays) residence->set_pinned(false);
  }
}

Backup::View view_shared_backup(Range bytes,
                                std::span<const std::pair<Range, ResidencePtr>> extents) {
  const size_t page = static_cast<size_t>(::getpagesize());
  const Address first = bytes.start / page * page;
  const Range pages{first, round_up(bytes.end(), page) - first};
  for (const auto& [range, residence] : extents) {
    if (!residence || !residence->is_asleep()) {
      throw std::invalid_argument("this tensor is awake, so use it as it is.");
    }
    if (!residence->is_saved()) {
      throw std::invalid_argument(
          "this tensor is shared, and still on its device, so it has no backup. It gets one once "
          "every process that has it is asleep: see kept_awake_by in regions().");
    }
    const Range part = overlap(pages, range);
    if (!residence->saved_pages().contains({part.start - range.start, part.size})) {
      throw std::invalid_argument("this tensor has no backup, because region '" +
                                  residence->region() +
                                  "' went to sleep with keep=False. Wake it, and then fill it.");
    }
  }

  static HostDriver* const host = new HostDriver;
  const std::shared_ptr<Reservation> addresses = Reservation::make(*host, pages.size, page);
  if (!addresses) throw NoRoom("The backup's addresses have run out (is `ulimit -v` set?).");
  // Its locks last as long as the mappings, in a forked child too.
  const ByteLocks viewer(reopen(extents[0].second->table()->locks().file()));
  if (!viewer.file()) throw_errno("open a backup");
  for (const auto& [range, residence] : extents) {
    const Range part = overlap(pages, range);
    residence->note_view(viewer);
    if (::mmap(pointer_at(addresses->range().start + (part.start - first)), part.size,
               PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, viewer.file().get(),
               static_cast<off_t>(residence->backup_offset() + (part.start - range.start))) ==
        MAP_FAILED) {
      throw_errno("map a backup");
    }
  }
  return {addresses->range().start + (bytes.start - first), addresses};
}

}  // namespace ipcrc
