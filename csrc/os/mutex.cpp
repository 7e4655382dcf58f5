#include "os/mutex.h"

#ifdef IPCRC_CHECKED

#include <algorithm>
#include <span>

namespace ipcrc {
namespace {

struct HeldLock {
  const void* mutex;
  LockRank rank;
};

// Not a vector, since other thread-local objects take locks in their destructors.
thread_local HeldLock held_locks[64];
thread_local size_t held_count = 0;

std::span<HeldLock> held() {
  return {held_locks, held_count};
}

}  // namespace

void check_lock_order(const void* mutex, LockRank rank, bool recursive) {
  if (recursive && std::ranges::count(held(), mutex, &HeldLock::mutex) > 0) return;
  for (const HeldLock& earlier : held()) {
    if (earlier.rank < rank) continue;
    fail_check("a thread takes a lock of rank " + std::to_string(static_cast<int>(rank)) +
               " under one of rank " + std::to_string(static_cast<int>(earlier.rank)));
  }
}

void note_locked(const void* mutex, LockRank rank) {
  if (held_count == std::size(held_locks)) fail_check("a thread holds too many locks");
  held_locks[held_count++] = {mutex, rank};
}

void note_unlocked(const void* mutex) {
  const auto entry = std::ranges::find(held(), mutex, &HeldLock::mutex);
  if (entry == held().end()) fail_check("a thread releases a lock that it does not hold");
  *entry = held_locks[--held_count];
}

}  // namespace ipcrc

#endif
