// When a stream is polled as it allocates.
//
// A stream that is first asked when it is busy can't show how far it has got, and so holds back
// even what was freed before its work began. So for a while after a stream has lagged, each is
// polled early in its work, and what its thread has freed on other streams is stamped just before.
// The thread may still have to launch a kernel on such a block, so both come several allocations
// after the free.
#pragma once

#include <atomic>
#include <optional>
#include <thread>

#include "driver/stream_progress.h"
#include "heap/supply.h"

namespace ipcrc {

class EarlyPolls {
 public:
  // No launch is expected to make this many large blocks for its arguments.
  static constexpr int kAllocationsBeforeAPoll = 8;

  // One stream's next poll. Used under that stream's lock.
  class Plan {
    friend class EarlyPolls;

    std::thread::id thread_;
    Duration made_at_{};
    Epoch epoch_ = 0;
    int allocations_left_ = 0;
  };

  explicit EarlyPolls(const ExtentPolicy& policy) : policy_(policy) {}

  // Thread-safe. Relaxed: a poll more or less changes only how much is known.
  void begin() { until_.store(coarse_time() + policy_.early_polls_for, std::memory_order_relaxed); }
  bool are_on() const { return until_.load(std::memory_order_relaxed) != Duration{}; }

  // Counts a large allocation. If a poll is due, returns the last epoch whose frees it may stamp.
  std::optional<Epoch> count(Plan& plan, StreamProgress& progress) {
    if (plan.allocations_left_ > 0 && plan.thread_ == std::this_thread::get_id()) {
      return --plan.allocations_left_ == 0 ? std::optional(plan.epoch_) : std::nullopt;
    }
    const Duration now = coarse_time();
    if (now > until_.load(std::memory_order_relaxed)) {
      until_.store({}, std::memory_order_relaxed);
    } else if (now - plan.made_at_ >= policy_.between_early_polls) {
      plan.thread_ = std::this_thread::get_id();
      plan.made_at_ = now;
      plan.epoch_ = progress.end_epoch();
      plan.allocations_left_ = kAllocationsBeforeAPoll;
    }
    return std::nullopt;
  }

 private:
  const ExtentPolicy& policy_;
  std::atomic<Duration> until_{};
};

}  // namespace ipcrc
