// Puts the regions of one heap to sleep, and wakes them. Thread-safe. docs/sleep.md has the
// promises.
//
// A sleep unmaps nothing until its backup is pinned and every copy is queued. A wake that fails
// unmaps what it has mapped. So each either happens or leaves all as it was.
#pragma once

#include "heap/sleeping.h"
#include "sleep/backup.h"
#include "sleep/mover.h"

namespace ipcrc {

class Sleeper {
 public:
  // Those of extents that sleep together with other processes' mappings of them.
  using SharedBackings = std::map<ExtentId, std::shared_ptr<Backing>>;

  struct Slept {
    size_t released_bytes = 0;
    // See FallingAsleep.
    size_t registered_bytes = 0;
    // They are unmapped. The caller sees to it that their shared blocks are saved.
    SharedBackings shared = {};
  };

  struct Status {
    bool asleep = false;
    size_t backup_bytes = 0;
  };

  // `sharing` hears of the extents that peers must unmap.
  Sleeper(Heap& heap, ChunkSource chunks, MakeHasher make_hasher, SharingHooks& sharing);

  const ChunkSource& chunks() const { return chunks_; }

  // Throws if a graph is being captured on the device. The next three do that too.
  void require_no_capture(const char* call) { require_pause(call); }

  // Throws NoRoom if the backups don't fit.
  Slept sleep(std::span<const SleepOrder> orders, const SleepLimits& limits);
  // Returns 0, or else the bytes that it needs and could not have. `shared` has the contents of
  // the shared blocks.
  size_t wake(std::span<const Region* const> regions, const SharedBackings& shared);
  // Frees all that no sleeping block has.
  void drop_backups();

  // Throws std::invalid_argument, saying why, unless `bytes` are asleep and kept.
  Backup::View view(Range bytes);
  // What the last sleep kept of `bytes`, if their region has woken and still has that backup.
  std::optional<Backup::View> view_of_last_sleep(Range bytes);
  // These don't wait for a sleep or a wake that is under way.
  std::map<const Region*, Status> statuses();
  // How much all sleeps together have copied. Relaxed: it orders nothing.
  size_t copied_bytes() const { return copied_bytes_.load(std::memory_order_relaxed); }

 private:
  // One region's share of a sleep.
  struct Falling {
    const Region* region;
    FallingAsleep part;
    Backup::Runs runs = {};
  };

  // These need the heap's lock of extents.
  Captures::Pause require_pause(const char* call);
  void wait_for_devices();
  Backup& backup_of(const Region& region);
  void queue_backups(std::span<Falling> falling, std::span<const std::shared_ptr<Extent>> extents,
                     Copier& copier);
  bool restore(std::span<const std::shared_ptr<Extent>> extents, std::span<const BackupSpan> spans,
               const SharedBackings& shared);
  void publish(const Region& region, std::optional<bool> asleep = std::nullopt);

  Heap& heap_;
  const ChunkSource chunks_;
  SharingHooks& sharing_;
  std::atomic<size_t> copied_bytes_ = 0;

  Mover mover_;
  std::map<const Region*, Backup> backups_;
  // Whether the program may have queued a copy into a backup since the last wake.
  bool viewed_ = false;

  LeafMutex statuses_mutex_;
  std::map<const Region*, Status> statuses_;
};

}  // namespace ipcrc
