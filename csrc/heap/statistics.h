// A device's counts and their peaks, kept without a word that every stream writes.
//
// Each stream counts in a Tally of its own, where each count also has a ceiling. The ceilings add
// up to no more than the peak, so no new peak can be set until some count passes its ceiling. Only
// then are the tallies added up, and that ceiling raised, at the cost of others if need be.
//
// Every atomic here is relaxed: each count has one writer at a time, and publishes nothing else.
// Only allocations that run at the same moment on different streams can make a peak inexact.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <map>
#include <vector>

#include "heap/pool_id.h"
#include "os/mutex.h"

namespace ipcrc {

enum class Gauge : uint8_t {
  // Blocks that are live or in limbo.
  kAllocatedBlocks,
  kAllocatedBytes,
  // Those, and the blocks that wait for other streams.
  kActiveBlocks,
  kActiveBytes,
  kRequestedBytes,
  kExtents,
  kSegments,
  kReservedBytes,
};

// In the order of PyTorch's StatType.
enum class Scope : uint8_t { kAll, kSmall, kLarge };

inline constexpr size_t kGauges = 8;
inline constexpr size_t kScopes = 3;
inline constexpr size_t kCells = kGauges * kScopes;

constexpr size_t cell_of(Gauge gauge, Scope scope) {
  return static_cast<size_t>(scope) * kGauges + static_cast<size_t>(gauge);
}

constexpr Scope scope_of(SizeClass size_class) {
  return size_class == SizeClass::kSmall ? Scope::kSmall : Scope::kLarge;
}

struct Reading {
  int64_t current = 0;
  int64_t peak = 0;
  int64_t raised = 0;
  int64_t lowered = 0;

  bool operator==(const Reading&) const = default;
};

struct Readings {
  std::array<Reading, kCells> cells;
  // Allocations that had to release cached memory and try again, and those that failed even so.
  int64_t retries = 0;
  int64_t failures = 0;
  int64_t synchronizations = 0;
  // How often a stream has had to take the lock that all share.
  int64_t settlements = 0;
  // How often one count was then added up over all streams.
  int64_t sums = 0;
  // The reserved bytes of each private pool that there has been.
  std::map<PoolId, std::array<Reading, kScopes>> private_pools;

  const Reading& operator()(Gauge gauge, Scope scope = Scope::kAll) const {
    return cells[cell_of(gauge, scope)];
  }
};

// Its writer holds the stream's lock.
class Tally {
 public:
  // Returns true if the tally must be settled.
  [[nodiscard]] bool raise(Gauge gauge, SizeClass size_class, size_t amount) {
    return raise(gauge, scope_of(size_class), amount) < 0;
  }
  // The same for the five gauges that count a new block.
  [[nodiscard]] bool raise_for_block(SizeClass size_class, size_t size, size_t requested) {
    const Scope scope = scope_of(size_class);
    return (raise(Gauge::kAllocatedBlocks, scope, 1) | raise(Gauge::kAllocatedBytes, scope, size) |
            raise(Gauge::kActiveBlocks, scope, 1) | raise(Gauge::kActiveBytes, scope, size) |
            raise(Gauge::kRequestedBytes, scope, requested)) < 0;
  }

  void lower(Gauge gauge, SizeClass size_class, size_t amount) {
    add(cells_[cell_of(gauge, Scope::kAll)].current, -amount);
    add(cells_[cell_of(gauge, scope_of(size_class))].current, -amount);
  }

  // All that there have been. No reset changes it.
  size_t allocations() const { return raised(Gauge::kAllocatedBlocks, Scope::kAll); }

  size_t frees(SizeClass size_class) const {
    const Cell& blocks = cells_[cell_of(Gauge::kAllocatedBlocks, scope_of(size_class))];
    return get(blocks.raised) - get(blocks.current);
  }

 private:
  friend class Statistics;
  using Count = std::atomic<int64_t>;

  struct Cell {
    int64_t slack() const { return get(ceiling) - get(current); }
    void set_slack(int64_t slack) {
      ceiling.store(get(current) + slack, std::memory_order_relaxed);
    }

    // Lowers the ceiling by what is missing, or by half the slack if that is more, and never below
    // the count. Returns by how much.
    int64_t give_up(int64_t missing) {
      const int64_t has = std::max<int64_t>(slack(), 0);
      const int64_t given = std::min(has, std::max(missing, has / 2));
      add(ceiling, -given);
      return given;
    }

    Count current = 0;
    // See Tally::raised().
    Count raised = 0;
    Count ceiling = 0;
  };

  static int64_t get(const Count& count) { return count.load(std::memory_order_relaxed); }

  static int64_t add(Count& count, size_t amount) {
    const int64_t sum = get(count) + static_cast<int64_t>(amount);
    count.store(sum, std::memory_order_relaxed);
    return sum;
  }

  // A block is allocated and active from the same moment, so those gauges rise together.
  static constexpr Gauge rises_with(Gauge gauge) {
    if (gauge == Gauge::kActiveBlocks) return Gauge::kAllocatedBlocks;
    return gauge == Gauge::kActiveBytes ? Gauge::kAllocatedBytes : gauge;
  }

  // Only the cells that no others imply keep this count.
  int64_t raised(Gauge gauge, Scope scope) const {
    if (scope == Scope::kAll) return raised(gauge, Scope::kSmall) + raised(gauge, Scope::kLarge);
    return get(cells_[cell_of(rises_with(gauge), scope)].raised);
  }

  // The result is negative if a count has passed its ceiling.
  int64_t raise(Gauge gauge, Scope scope, size_t amount) {
    Cell &all = cells_[cell_of(gauge, Scope::kAll)], &own = cells_[cell_of(gauge, scope)];
    if (rises_with(gauge) == gauge) add(own.raised, amount);
    return (get(all.ceiling) - add(all.current, amount)) |
           (get(own.ceiling) - add(own.current, amount));
  }

  std::array<Cell, kCells> cells_;
};

class Statistics {
 public:
  // The tally must outlive this.
  void enroll(Tally& tally);
  void settle(Tally& tally);
  void count(int64_t Readings::* event);

  // Does nothing for the default pool.
  void count_private(PoolId pool, SizeClass size_class, int64_t reserved);

  Readings read();
  int64_t current(Gauge gauge);
  void reset_peaks();
  void reset_accumulated();

 private:
  static constexpr int64_t kBorrowsInARow = 32;

  Reading total(size_t cell) const;
  bool borrow(size_t cell, Tally::Cell& own);
  void settle(size_t cell, Tally::Cell& own);

  LeafMutex mutex_;
  std::vector<Tally*> tallies_;
  // The count that last found no room under the peak, unless a later settlement has found some.
  std::array<Tally::Cell*, kCells> last_short_{};
  // Has the peaks and the events, and the accumulated counts as they were at the last reset.
  Readings kept_;
};

}  // namespace ipcrc
