// Every lock, and the order in which a thread may take them.
//
// In the package these are the standard library's types. A checked build (os/check.h) ends the
// process when a thread takes a lock out of order, whether or not another thread contends.
#pragma once

#include <condition_variable>
#include <mutex>

#include "os/check.h"

namespace ipcrc {

// A thread may wait for a lock only if its rank comes after that of every lock that the thread
// holds. So locks of one rank are taken one at a time.
enum class LockRank {
  // Held for the whole of a sleep or a wake.
  kSleeping,
  // Held while shared extents are saved or restored.
  kSharedBackups,
  // Held while extents go back to the driver, or from one stream to another.
  kReleasing,
  // Held while host memory is pinned.
  kPinning,
  // Held while the journal calls its tracer.
  kTracing,
  kHistory,
  kStockMemory,
  // Held while a part of the runtime is made.
  kStarting,
  kWindows,
  kWindow,
  kChannelTable,
  // PyTorch's own table of workspaces comes just before this.
  kWorkspaces,
  kIdleWatch,
  kGraphBlocks,
  kPublications,
  // Owner, Holder and Server.
  kSharing,
  kStreamPools,
  // ImportCache, Connection and Gates.
  kPeer,
  kResidences,
  kResidenceTable,
  kSeating,
  kStreamProgress,
  kStreamFences,
  kTimeline,
  kPrivatePools,
  kCaptures,
  // Held while a shard of a table is opened.
  kTableShard,
  // No other lock is taken under one of these.
  kLeaf,
};

#ifdef IPCRC_CHECKED

// These keep the calling thread's list of held locks.
void check_lock_order(const void* mutex, LockRank rank, bool recursive);
void note_locked(const void* mutex, LockRank rank);
void note_unlocked(const void* mutex);

template <LockRank kRank, class Base = std::mutex>
class Mutex {
 public:
  void lock() {
    check_lock_order(this, kRank, std::is_same_v<Base, std::recursive_mutex>);
    base_.lock();
    note_locked(this, kRank);
  }
  // It never waits, so it can't take part in a deadlock.
  bool try_lock() {
    if (!base_.try_lock()) return false;
    note_locked(this, kRank);
    return true;
  }
  void unlock() {
    note_unlocked(this);
    base_.unlock();
  }

 private:
  Base base_;
};

using Condition = std::condition_variable_any;

#else

template <LockRank, class Base = std::mutex>
using Mutex = Base;
using Condition = std::condition_variable;

#endif

template <LockRank kRank>
using RecursiveMutex = Mutex<kRank, std::recursive_mutex>;
using LeafMutex = Mutex<LockRank::kLeaf>;

}  // namespace ipcrc
