// A stretch of reserved addresses in which extents lie side by side, found from any address in it.
// One extent of classic memory is an arena too.
#pragma once

#include <atomic>

#include "memory/reservation.h"

namespace ipcrc {

class Arena {
 public:
  // Reserved arenas start and end on multiples of this, so that one table maps any address to its
  // arena.
  static constexpr size_t kAlignment = kGiB;

  // At least `size` bytes for an arena. Null if there is no such stretch of addresses left.
  static std::unique_ptr<Reservation> reserve(Driver& driver, size_t size);
  explicit Arena(std::unique_ptr<Reservation> reservation);
  // For classic memory, which may lie anywhere. It has at least a huge page.
  explicit Arena(Range range);
  ~Arena();

  // Takes no lock, and accepts any address. Acquire: pairs with the release in publish().
  static Arena* containing(Address address) {
    const size_t index = address / kAlignment;
    if (index >= kTableSize) return nullptr;
    Arena* const reserved = table_[index].load(std::memory_order_acquire);
    return reserved != nullptr ? reserved : classic_containing(address);
  }

  // Makes every address unknown, so that a forked child frees nothing of its parent's.
  static void forget_all_after_fork() noexcept;

  Range range() const { return range_; }

 private:
  // Linux hands out no higher address unless it is asked to. Only touched pages take memory.
  static constexpr size_t kTableSize = (size_t{1} << 48) / kAlignment;
  static std::atomic<Arena*> table_[kTableSize];

  static Arena* classic_containing(Address address);
  void publish(Arena* value);
  void publish_classic(Arena* value);

  const std::unique_ptr<Reservation> reservation_;
  const Range range_;
};

}  // namespace ipcrc
