// The freed blocks of a stream on which a launch may still follow. Used under the stream's lock.
//
// An extension may free a temporary before it launches a kernel on it, as with
// `x.contiguous().data_ptr()`, and may allocate its outputs in between. That works on the stock
// allocator, where the block stays with its stream. So a free counts as the block's last use only
// once it is *stamped* with an epoch: when its thread turns to another stream or waits for the
// device, or after a second.
//
// The newest frees are listed one by one. The stream's next large allocation may reuse them, so it
// folds them into a *cohort*, which is stamped as a whole. A page's epoch identifies its cohort.
#pragma once

#include <thread>
#include <vector>

#include "heap/pool_arena.h"

namespace ipcrc {

class RecentFrees {
 public:
  explicit RecentFrees(StreamProgress* progress) : progress_(progress) {
    frees_.reserve(2 * kMostListed);
    cohorts_.reserve(kMostCohorts);
  }

  // None of these throws.

  // `block` lies in an arena that transfers.
  void add(Range block);
  // The cohorts become the calling thread's, which may be about to reuse their blocks.
  void note_allocation() {
    if (!frees_.empty()) fold(frees_.size());
    thread_ = std::this_thread::get_id();
  }
  // Afterwards the list refers to no arena.
  void fold_all() { fold_for_their_threads(frees_.size()); }

  // Stamps what is old, and what the calling thread freed in epoch `last` or before.
  void stamp_finished(Epoch last);
  // Before a wait for the device. Makes the stamped cohorts the first, which no later one absorbs.
  void join_stamped();
  // Work that was queued after that epoch does not touch the free `range`.
  Epoch last_use(Range range) const;

 private:
  static constexpr size_t kMostListed = 16;
  // Beyond that the second and third become one, which only makes some frees count as later.
  static constexpr size_t kMostCohorts = 32;

  struct Free {
    Range block;
    std::thread::id thread;
    Duration time;
    Epoch epoch;
  };

  struct Cohort {
    // Its pages have this epoch or a later one.
    Epoch first;
    Duration began;
    Free newest;
    // Cohorts are stamped from the oldest on.
    Epoch stamp = kLastEpoch;
  };

  bool has_unstamped_cohort() const {
    return !cohorts_.empty() && cohorts_.back().stamp == kLastEpoch;
  }
  void mark(const Free& free) const;
  void fold(size_t count);
  void fold_for_their_threads(size_t count);

  StreamProgress* const progress_;
  std::vector<Free> frees_;
  std::vector<Cohort> cohorts_;
  // Whose the unstamped cohorts are. If they are several threads', it is nobody.
  std::thread::id thread_;
};

}  // namespace ipcrc
