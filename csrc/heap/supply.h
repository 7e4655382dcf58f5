// Makes a heap's extents: how large they are, and whether the limit allows them.
#pragma once

#include <atomic>
#include <memory>

#include "driver/driver.h"
#include "memory/extent.h"

namespace ipcrc {

// Chosen by replaying recorded traces: see tools/replay_traces.
struct ExtentPolicy {
  // An extent is at least this fraction of its pool, so that their number grows as a logarithm.
  size_t pool_divisor = 512;
  // Part of an extent can't be moved or released, so one small block must not pin too much. But a
  // huge request has no more than `most_for_a_block`, since a peer imports each one.
  size_t largest = 128 * kMiB;
  size_t most_for_a_block = 32;
  // Once a stream has more than `medium_pool`, its blocks up to `largest_medium` get extents of
  // their own size, so that one that outlives its neighbours keeps little memory. That is on top of
  // what the stream has free, so it ends at `medium_pool` or a fraction of the rest, whichever is
  // more.
  size_t largest_medium = 4 * kMiB;
  size_t medium_pool = 32 * kMiB;
  size_t medium_divisor = 256;
  // A pool that grows by `least_load` and frees nothing is being loaded, most likely with weights,
  // which a peer imports extent by extent. It then takes a fraction of the load so far at a time,
  // up to `most_ahead`. What is left over goes to the work that follows.
  size_t least_load = kGiB;
  size_t load_divisor = 16;
  size_t most_ahead = 512 * kMiB;
  // Moving an idle extent takes about as long as launching a few dozen kernels. A stream can make
  // `most_moves` at once, and earns another for each `allocations_per_move`. With none left it
  // grows instead, so extents can't move back and forth for ever.
  size_t most_moves = 512;
  size_t allocations_per_move = 256;
  // It also grows instead once so many of its old addresses are still mapped. Each costs 1 KiB of
  // the GPU's page tables, and 30 us when the cache is next emptied.
  size_t most_vacated = 8192;
  // Transfers between streams take at most one part in so many of the time, after a first second's
  // worth. Beyond that a stream grows, and so soon has enough of its own. 0 is for no limit.
  size_t time_per_transfer = 20;
  // See EarlyPolls. A poll takes a microsecond or two.
  Duration early_polls_for = std::chrono::seconds(10);
  Duration between_early_polls = std::chrono::milliseconds(1);
  // Every pool is as a MemPool is: each of its extents is a segment of its own, and never moves.
  bool fixed = false;
  // Such a segment is a whole number of the blocks that it is made for. Otherwise it has the stock
  // allocator's size.
  bool packed = false;
  // Whether the memory fraction applies. If not, only the memory's source refuses.
  bool limited = true;

  // Untouched host memory costs nothing, but each extent keeps a descriptor open.
  static ExtentPolicy for_host() { return {.pool_divisor = 8, .largest = 64 * kGiB}; }
  // A copy can't span two pinned extents.
  static ExtentPolicy for_pinned() { return {.fixed = true, .packed = true, .limited = false}; }
};

class Supply {
 public:
  // `driver` has the addresses, and `source` the memory.
  Supply(Driver& driver, MemorySource& source, ExtentPolicy policy);

  Driver& driver() const { return driver_; }
  MemorySource& source() const { return source_; }
  const ExtentPolicy& policy() const { return policy_; }
  size_t granularity() const { return granularity_; }
  size_t total() const { return total_; }

  // What its backings have, from just before each is made until it is gone.
  size_t held() const { return reserved_.load(std::memory_order_relaxed); }

  // The most that may be reserved. Relaxed: none of these numbers publishes anything.
  size_t limit() const {
    return policy_.limited ? static_cast<size_t>(fraction() * static_cast<double>(total_))
                           : SIZE_MAX;
  }
  double fraction() const { return fraction_.load(std::memory_order_relaxed); }
  void set_fraction(double fraction) { fraction_.store(fraction, std::memory_order_relaxed); }
  // What another allocator of this process has, which counts against the limit too.
  void set_stock_bytes(size_t bytes) { stock_bytes_.store(bytes, std::memory_order_relaxed); }
  bool allows(size_t bytes) const {
    return reserved_.load(std::memory_order_relaxed) +
               stock_bytes_.load(std::memory_order_relaxed) + bytes <=
           limit();
  }

  // The same, and if that is many extents, whether the device has it. Otherwise a request that must
  // fail would first take all the free memory, from under other processes.
  bool may_have(size_t bytes) const {
    return allows(bytes) && (bytes <= policy_.largest || bytes <= source_.capacity().free);
  }

  // `source` says how much of a GPU the calling thread's new extents must leave free.
  static void set_margin_source(size_t (*source)());
  size_t margin() const;

  // How large an extent a pool would like, when it has grown by `load` since its last free.
  size_t generous_size(size_t pool_size, size_t load) const;
  // How large a segment a fixed pool would like, for a block of `size`.
  size_t segment_size(size_t pool_size, size_t size) const;
  // The next extent for a block of `block_size` that lacks `shortfall`, mapped at the start of
  // `hole`. It may be smaller than the shortfall. Null if there is no memory.
  std::shared_ptr<Extent> make(Range hole, size_t shortfall, size_t block_size, size_t generous);
  std::shared_ptr<Extent> make_exactly(Range range);
  // Wherever the driver puts it.
  std::shared_ptr<Extent> make_classic(size_t size);
  // It counts against the limit for as long as it lives.
  std::shared_ptr<Backing> make_backing(size_t size);
  // The same for one that was made elsewhere, whatever the limit.
  std::shared_ptr<Backing> adopt(std::unique_ptr<Backing> backing, size_t size);

 private:
  Driver& driver_;
  MemorySource& source_;
  const ExtentPolicy policy_;
  const size_t granularity_;
  const size_t total_;
  std::atomic<double> fraction_ = 1;
  std::atomic<size_t> stock_bytes_ = 0;
  std::atomic<size_t> reserved_ = 0;
};

}  // namespace ipcrc
