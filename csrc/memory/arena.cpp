#include "memory/arena.h"

namespace ipcrc {
namespace {

// Whether any arena was ever made. Relaxed: only a forked child reads it.
std::atomic<bool> arena_table_used = false;

}  // namespace

std::atomic<Arena*> Arena::table_[Arena::kTableSize];

std::unique_ptr<Reservation> Arena::reserve(Driver& driver, size_t size) {
  auto reservation = Reservation::make(driver, round_up(size, kAlignment), kAlignment);
  if (!reservation || reservation->range().end() / kAlignment > kTableSize) return nullptr;
  return reservation;
}

Arena::Arena(std::unique_ptr<Reservation> reservation) : reservation_(std::move(reservation)) {
  arena_table_used.store(true, std::memory_order_relaxed);
  publish(this);
}

Arena::~Arena() {
  publish(nullptr);
}

void Arena::publish(Arena* value) {
  for (Address address = range().start; address < range().end(); address += kAlignment) {
    table_[address / kAlignment].store(value, std::memory_order_release);
  }
}

void Arena::forget_all_after_fork() noexcept {
  if (!arena_table_used.load(std::memory_order_relaxed)) return;
  for (auto& entry : table_) {
    if (entry.load(std::memory_order_relaxed)) entry.store(nullptr, std::memory_order_relaxed);
  }
}

}  // namespace ipcrc
