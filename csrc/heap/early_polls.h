// When a stream is polled as it allocates. Thread-safe.
//
// A stream that is first asked when it is busy can't show how far it has got, and so holds back
// even what was freed before its work began. So for a while after a stream has lagged, each is
// polled early in its work. A thread may allocate between a temporary's free and the launch that
// reads it, so such a poll comes several allocations after the epoch that it asks about.
//
// Every atomic here is relaxed: a poll more or less changes only how much is known.
#pragma once

#include <atomic>

#include "driver/stream_progress.h"
#include "heap/supply.h"

namespace ipcrc {

class EarlyPolls {
 public:
  // No launch is expected to make this many large blocks for its arguments.
  static constexpr int kAllocationsBeforeAPoll = 8;

  // One stream's next poll.
  class Plan {
   public:
    void make(Epoch epoch) {
      epoch_.store(epoch, std::memory_order_relaxed);
      allocations_left_.store(kAllocationsBeforeAPoll, std::memory_order_relaxed);
    }
    Epoch epoch() const { return epoch_.load(std::memory_order_relaxed); }

   private:
    friend class EarlyPolls;

    std::atomic<Duration> made_at_{};
    std::atomic<Epoch> epoch_ = 0;
    std::atomic<int> allocations_left_ = 0;
  };

  enum class Step { kNothing, kMakePlan, kPoll };

  explicit EarlyPolls(const ExtentPolicy& policy) : policy_(policy) {}

  void begin() { until_.store(coarse_time() + policy_.early_polls_for, std::memory_order_relaxed); }
  bool are_on() const { return until_.load(std::memory_order_relaxed) != Duration{}; }

  // What a large allocation on the plan's stream should do.
  Step next(Plan& plan) {
    if (const int left = plan.allocations_left_.load(std::memory_order_relaxed); left > 0) {
      plan.allocations_left_.store(left - 1, std::memory_order_relaxed);
      return left == 1 ? Step::kPoll : Step::kNothing;
    }
    const Duration now = coarse_time();
    if (now > until_.load(std::memory_order_relaxed)) {
      until_.store({}, std::memory_order_relaxed);
      return Step::kNothing;
    }
    if (now - plan.made_at_.load(std::memory_order_relaxed) < policy_.between_early_polls) {
      return Step::kNothing;
    }
    plan.made_at_.store(now, std::memory_order_relaxed);
    return Step::kMakePlan;
  }

 private:
  const ExtentPolicy& policy_;
  std::atomic<Duration> until_{};
};

}  // namespace ipcrc
