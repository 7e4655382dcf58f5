#include "heap/recent_frees.h"

#include <algorithm>

namespace ipcrc {
namespace {

// Even a first launch, which loads its kernel, is queued within this time.
constexpr std::chrono::seconds kLongestLaunch{1};
// So that the early frees of a thread that stays on its stream grow old.
constexpr std::chrono::milliseconds kLongestCohort{125};

}  // namespace

void RecentFrees::add(Range block) {
  if (frees_.size() == 2 * kMostListed) fold_for_their_threads(kMostListed);
  frees_.push_back({block, std::this_thread::get_id(), coarse_time(), progress_->now()});
}

void RecentFrees::stamp_finished(Epoch last) {
  if (frees_.empty() && !has_unstamped_cohort()) return;
  const auto finished = [last, old = coarse_time() - kLongestLaunch](const Free& free,
                                                                     std::thread::id thread) {
    return free.time < old || (thread == std::this_thread::get_id() && free.epoch <= last);
  };
  std::erase_if(frees_, [&](const Free& free) {
    if (!finished(free, free.thread)) return false;
    mark(free);
    return true;
  });
  for (Cohort& cohort : cohorts_) {
    if (cohort.stamp != kLastEpoch) continue;
    if (!finished(cohort.newest, thread_)) break;
    cohort.stamp = progress_->now();
  }
}

void RecentFrees::join_stamped() {
  const auto end = std::ranges::find(cohorts_, kLastEpoch, &Cohort::stamp);
  if (end == cohorts_.begin()) return;
  std::prev(end)->first = cohorts_.front().first;
  cohorts_.erase(cohorts_.begin(), std::prev(end));
}

Epoch RecentFrees::last_use(Range range) const {
  const auto overlaps = [&](const Free& free) { return overlap(free.block, range).size > 0; };
  if (std::ranges::any_of(frees_, overlaps)) return kLastEpoch;
  const Epoch marked = PoolArena::containing(range.start)->last_use(range);
  const auto later = std::ranges::upper_bound(cohorts_, marked, {}, &Cohort::first);
  return later == cohorts_.begin() ? marked : std::max(marked, std::prev(later)->stamp);
}

void RecentFrees::mark(const Free& free) const {
  PoolArena::containing(free.block.start)->set_last_use(free.block, progress_->now());
}

void RecentFrees::fold(size_t count) {
  const Free& newest = frees_[count - 1];
  if (has_unstamped_cohort() && newest.time - cohorts_.back().began < kLongestCohort) {
    cohorts_.back().newest = newest;
  } else {
    if (cohorts_.size() == kMostCohorts) {
      cohorts_[2].first = cohorts_[1].first;
      cohorts_.erase(cohorts_.begin() + 1);
    }
    cohorts_.push_back({progress_->end_epoch() + 1, newest.time, newest});
  }
  const auto end = frees_.begin() + static_cast<ptrdiff_t>(count);
  std::for_each(frees_.begin(), end, [this](const Free& free) { mark(free); });
  frees_.erase(frees_.begin(), end);
}

void RecentFrees::fold_for_their_threads(size_t count) {
  if (count == 0) return;
  if (!has_unstamped_cohort()) thread_ = frees_.front().thread;
  for (const Free& free : std::span(frees_).first(count)) {
    if (free.thread != thread_) thread_ = {};
  }
  fold(count);
}

}  // namespace ipcrc
