// PyTorch's two tables of workspaces, for cuBLAS and cuBLASLt, and the look-up that fills them.
#pragma once

#include <c10/core/Allocator.h>

#include <atomic>

#include "cublas/workspaces.h"

namespace ipcrc {

// Tells the allocation of a workspace from that of a tensor. PyTorch makes both with the same call,
// so only the caller can: it is the look-up, or a helper of that. If a build of PyTorch hides this,
// its workspaces are ordinary blocks, as with the stock allocator.
class BlasLookup {
 public:
  // `caller` is the return address of the allocator's method. Once a place is known to be something
  // else, this is one load. Relaxed: an address publishes nothing.
  static bool is_at(const void* caller) {
    return others_[slot_of(caller)].load(std::memory_order_relaxed) != caller && inspect(caller);
  }

  // Has `before` called as each look-up begins, with no lock held, and at times when none does.
  // Returns false, and changes nothing, if this build of PyTorch does not allow it.
  static bool watch(void (*before)() noexcept);

 private:
  static constexpr unsigned kSlotBits = 10;

  static size_t slot_of(const void* caller) {
    return (address_of(caller) * 0x9e3779b97f4a7c15) >> (64 - kSlotBits);
  }
  static bool inspect(const void* caller);

  static inline std::atomic<const void*> others_[1 << kSlotBits];
};

// The context of each of our entries.
struct BlasEntry {
  Workspaces::Entry number;
  Workspaces::Thread thread;
  bool stream_lasts;
};

// Removes those of the entries with this deleter that `stays` refuses. A handle of `caller`'s that
// still points at such a workspace goes back to cuBLAS's own, since a program may keep a handle.
void filter_blas_entries(c10::DeleterFnPtr deleter, Workspaces::Thread caller,
                         const std::function<bool(Workspaces::Entry)>& stays);
// Erases every entry, ours or not.
void clear_blas_tables();

}  // namespace ipcrc
