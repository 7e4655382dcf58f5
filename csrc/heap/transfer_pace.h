// How much time a heap spends on passing memory between its streams.
#pragma once

#include <atomic>

#include "heap/supply.h"

namespace ipcrc {

class TransferPace {
 public:
  explicit TransferPace(const ExtentPolicy& policy) : policy_(policy) {}

  // These two need Heap::lock_extents(). See ExtentPolicy::time_per_transfer.
  bool allows_search(Time now) const { return now >= next_search_; }
  void charge_search(Time began) {
    next_search_ = std::max(next_search_, began - std::chrono::seconds(1)) +
                   (Clock::now() - began) * policy_.time_per_transfer;
  }

  // A busy stream can't show how far it had got when its work began, and so holds back all that
  // was freed before then. So for a while after that has happened, streams are polled as they
  // allocate. Relaxed: a poll more or less changes only how much is known.
  void begin_early_polls() {
    polls_until_.store(coarse_time() + policy_.early_polls_for, std::memory_order_relaxed);
  }
  bool polls_early() const { return polls_until_.load(std::memory_order_relaxed) != Duration{}; }
  // `last` is the stream's own, and is set if the result is true.
  bool is_poll_due(std::atomic<Duration>& last) {
    const Duration now = coarse_time();
    if (now > polls_until_.load(std::memory_order_relaxed)) {
      polls_until_.store({}, std::memory_order_relaxed);
      return false;
    }
    if (now - last.load(std::memory_order_relaxed) < policy_.between_early_polls) return false;
    last.store(now, std::memory_order_relaxed);
    return true;
  }

 private:
  const ExtentPolicy& policy_;
  Time next_search_;
  std::atomic<Duration> polls_until_{};
};

}  // namespace ipcrc
