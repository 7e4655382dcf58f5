#include "memory/arena.h"

#include <array>
#include <stdexcept>

namespace ipcrc {
namespace {

// Whether any arena was ever made, and any classic one. Relaxed: only a forked child reads them.
std::atomic<bool> arena_table_used = false, classic_pages_used = false;

// The classic arenas in one huge page: at most one that has its first byte, and one that begins
// later. Each bound is written before the release of its pointer, and read after the acquire.
struct ClassicPage {
  std::atomic<Arena*> lower, upper;
  std::atomic<Address> lower_end, upper_start;
};
using ClassicPages = std::array<ClassicPage, Arena::kAlignment / kHugePage>;

// Made at first need, and never freed.
std::atomic<ClassicPages*> classic_pages[(size_t{1} << 48) / Arena::kAlignment];

ClassicPage& classic_page_of(Address address) {
  std::atomic<ClassicPages*>& entry = classic_pages[address / Arena::kAlignment];
  ClassicPages* pages = entry.load(std::memory_order_acquire);
  if (pages == nullptr) {
    auto fresh = std::make_unique<ClassicPages>();
    if (entry.compare_exchange_strong(pages, fresh.get())) pages = fresh.release();
  }
  return (*pages)[address % Arena::kAlignment / kHugePage];
}

}  // namespace

std::atomic<Arena*> Arena::table_[Arena::kTableSize];

std::unique_ptr<Reservation> Arena::reserve(Driver& driver, size_t size) {
  auto reservation = Reservation::make(driver, round_up(size, kAlignment), kAlignment);
  if (!reservation || reservation->range().end() / kAlignment > kTableSize) return nullptr;
  return reservation;
}

Arena::Arena(std::unique_ptr<Reservation> reservation)
    : reservation_(std::move(reservation)), range_(reservation_->range()) {
  arena_table_used.store(true, std::memory_order_relaxed);
  publish(this);
}

Arena::Arena(Range range) : range_(range) {
  if (range.end() / kAlignment >= kTableSize) throw std::runtime_error("an address is too high");
  arena_table_used.store(true, std::memory_order_relaxed);
  classic_pages_used.store(true, std::memory_order_relaxed);
  // All that can throw comes first.
  for (Address address = range.start; address < range.end(); address += kAlignment)
    classic_page_of(address);
  classic_page_of(range.end() - 1);
  publish_classic(this);
}

Arena::~Arena() {
  reservation_ ? publish(nullptr) : publish_classic(nullptr);
}

[[gnu::noinline]] Arena* Arena::classic_containing(Address address) {
  if (classic_pages[address / kAlignment].load(std::memory_order_relaxed) == nullptr)
    return nullptr;
  const ClassicPage& page = classic_page_of(address);
  Arena* const lower = page.lower.load(std::memory_order_acquire);
  if (lower != nullptr && address < page.lower_end.load(std::memory_order_relaxed)) return lower;
  Arena* const upper = page.upper.load(std::memory_order_acquire);
  return address >= page.upper_start.load(std::memory_order_relaxed) ? upper : nullptr;
}

void Arena::publish_classic(Arena* value) {
  for (Address at = range_.start; at < range_.end(); at = round_up(at + 1, kHugePage)) {
    ClassicPage& page = classic_page_of(at);
    const bool is_lower = at % kHugePage == 0;
    (is_lower ? page.lower_end : page.upper_start)
        .store(is_lower ? range_.end() : at, std::memory_order_relaxed);
    (is_lower ? page.lower : page.upper).store(value, std::memory_order_release);
  }
}

void Arena::publish(Arena* value) {
  for (Address address = range().start; address < range().end(); address += kAlignment) {
    table_[address / kAlignment].store(value, std::memory_order_release);
  }
}

void Arena::forget_all_after_fork() noexcept {
  if (!arena_table_used.load(std::memory_order_relaxed)) return;
  const auto clear = [](auto& table) {
    for (auto& entry : table) {
      if (entry.load(std::memory_order_relaxed)) entry.store(nullptr, std::memory_order_relaxed);
    }
  };
  clear(table_);
  if (classic_pages_used.load(std::memory_order_relaxed)) clear(classic_pages);
}

}  // namespace ipcrc
