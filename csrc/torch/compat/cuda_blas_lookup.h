// The look-up, with which PyTorch finds a workspace in its tables or allocates one for them.
#pragma once

#include "os/units.h"
#include "torch/compat/check.h"

namespace ipcrc {

extern Check blas_lookup_check;

// Tells the allocation of a workspace from that of a tensor. PyTorch makes both with the same call,
// so only the caller can: it is the function that has just asked for a table, or a helper of that.
class BlasLookup {
 public:
  // Has `before` called as each look-up begins, with no lock held, and at times when none does.
  // Returns false, and changes nothing, if a check of the tables or of the look-up fails.
  static bool watch(void (*before)() noexcept);

  // `caller` is the return address of the allocator's method. Once a place is known to be something
  // else, this is one load. Relaxed: an address publishes nothing.
  static bool is_at(const void* caller) {
    return others_[slot_of(caller)].load(std::memory_order_relaxed) != caller && inspect(caller);
  }

 private:
  static constexpr unsigned kSlotBits = 10;

  static size_t slot_of(const void* caller) {
    return (address_of(caller) * 0x9e3779b97f4a7c15) >> (64 - kSlotBits);
  }
  static bool inspect(const void* caller);

  static inline std::atomic<const void*> others_[1 << kSlotBits];
};

}  // namespace ipcrc
