// Saves and restores the shared extents of one device. Thread-safe.
//
// It copies through addresses of its own, so the program's stay unmapped until it asks to wake.
#pragma once

#include "heap/heap.h"
#include "ipc/residence/residence.h"
#include "memory/pinned_memory.h"
#include "sleep/backup.h"
#include "sleep/mover.h"

namespace ipcrc {

class SharedBackups {
 public:
  struct Restored {
    std::vector<Residence::Waking> wakings;
    // The bytes that it needed, if the device does not have them.
    size_t needed = 0;
  };

  SharedBackups(Heap& heap, Driver& addresses, PinnedMemory& memory, MakeHasher make_hasher)
      : heap_(heap),
        chunks_{addresses, memory},
        memory_(memory),
        mover_(heap.driver(), std::move(make_hasher)) {}

  // These two leave out an extent that any process has awake or is working on, and do nothing
  // during a capture. If they throw, each extent has either changed completely or not at all.

  // Returns whether it saved any. Throws NoRoom if the host has too little memory.
  bool save(std::span<const ResidencePtr> residences);
  // It restores none unless the device has room for `also_needed` bytes besides.
  Restored restore(std::span<const ResidencePtr> residences, size_t also_needed);

  // Unpins the backups of extents that have gone, and perhaps of those that are awake. That waits
  // for the device, so only a call of the program's may do it.
  void unpin(bool awake_too);
  // How much all saves together have copied. Relaxed: it orders nothing.
  size_t copied_bytes() const { return copied_bytes_.load(std::memory_order_relaxed); }

 private:
  // This process's mapping of one backup.
  struct Pin {
    Range pages;
    std::unique_ptr<Chunk> chunk;
    // Of `digested`, as it was in the backup's `version`.
    std::vector<Digest> digests;
    Range digested;
    uint64_t version = 0;
  };

  struct Job;

  // These need the lock.
  std::vector<Chunk*> place_pins(std::span<Job> jobs);
  template <class Queue, class Finish>
  void run(std::span<Job> jobs, Queue queue, Finish finish);
  void queue_save(Job& job, Copier& copier);

  Heap& heap_;
  const ChunkSource chunks_;
  PinnedMemory& memory_;
  std::atomic<size_t> copied_bytes_ = 0;

  Mutex<LockRank::kSharedBackups> mutex_;
  Mover mover_;
  std::map<std::weak_ptr<Residence>, Pin, std::owner_less<>> pins_;
};

// Host memory on the backups of neighbouring extents, for `bytes` of a shared block. Throws
// std::invalid_argument, saying why, unless all of them are saved.
Backup::View view_shared_backup(Range bytes,
                                std::span<const std::pair<Range, ResidencePtr>> extents);

}  // namespace ipcrc
