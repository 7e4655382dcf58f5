// The arena of a pool, and which pool has each part of it now.
#pragma once

#include <algorithm>
#include <cstdlib>
#include <span>

#include "driver/stream_progress.h"
#include "memory/arena.h"

namespace ipcrc {

class Pool;

class PoolArena : public Arena, public std::enable_shared_from_this<PoolArena> {
 public:
  // `addresses` are as Arena takes them. Only if it `transfers` can parts go to other pools.
  PoolArena(auto addresses, Pool& first_pool, bool transfers)
      : Arena(std::move(addresses)), first_pool_(first_pool) {
    if (!transfers) return;
    // Most of it is never touched, and so takes no memory.
    pages_.reset(static_cast<Page*>(std::calloc(range().size / kPage, sizeof(Page))));
    if (!pages_) throw std::bad_alloc();
  }

  // Every arena is some pool's.
  static PoolArena* containing(Address address) {
    return static_cast<PoolArena*>(Arena::containing(address));
  }

  // Takes no lock, and accepts any address. Acquire: pairs with the releases in set_pool().
  static Pool* pool_at(Address address) {
    const PoolArena* arena = containing(address);
    if (arena == nullptr) return nullptr;
    if (!arena->has_guests_.load(std::memory_order_acquire)) [[likely]] {
      return &arena->first_pool_;
    }
    Pool* guest = std::atomic_ref(arena->page(address).guest).load(std::memory_order_acquire);
    return guest ? guest : &arena->first_pool_;
  }

  // The pool that reserved it.
  Pool& first_pool() const { return first_pool_; }

  // These are for an arena that transfers, and for the pool that has `range`, under its lock.

  void set_pool(Range range, Pool& pool) {
    for (Page& one : pages(range)) {
      std::atomic_ref(one.guest).store(&pool == &first_pool_ ? nullptr : &pool,
                                       std::memory_order_release);
    }
    has_guests_.store(true, std::memory_order_release);
  }
  void set_last_use(Range range, Epoch epoch) {
    const std::span<Page> all = pages(range);
    // A page that it shares with a neighbour keeps that one's use, if it is later.
    const Epoch first = range.start % kPage ? all.front().last_use : 0;
    const Epoch last = range.end() % kPage ? all.back().last_use : 0;
    for (Page& one : all) one.last_use = epoch;
    all.front().last_use = std::max(epoch, first);
    all.back().last_use = std::max(all.back().last_use, last);
  }
  // For an extent that has moved here from `old`. The pages that a graph may use stay so, since it
  // still reaches them at their old addresses.
  void inherit_graph_uses(Range range, Range old) {
    const PoolArena& source = *containing(old.start);
    if (!source.pages_) return;
    for (size_t offset = 0; offset < range.size; offset += kPage) {
      if (source.page(old.start + offset).last_use == kLastEpoch) {
        page(range.start + offset).last_use = kLastEpoch;
      }
    }
  }
  // For free memory: work that was queued after this epoch does not touch it.
  Epoch last_use(Range range) const {
    return std::ranges::max_element(pages(range), {}, &Page::last_use)->last_use;
  }

  // The extents of an arena that transfers are multiples of this.
  static constexpr size_t kPage = 2 * kMiB;

 private:
  struct Page {
    // Null for the first pool.
    Pool* guest;
    Epoch last_use;
  };
  struct Free {
    void operator()(Page* pages) const { std::free(pages); }
  };

  Page& page(Address address) const { return pages_[(address - range().start) / kPage]; }
  std::span<Page> pages(Range range) const {
    return {&page(range.start), &page(range.end() - 1) + 1};
  }

  Pool& first_pool_;
  std::atomic<bool> has_guests_ = false;
  std::unique_ptr<Page[], Free> pages_;
};

}  // namespace ipcrc
