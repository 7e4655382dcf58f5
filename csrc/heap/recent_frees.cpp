#include "heap/recent_frees.h"

#include <ctime>

namespace ipcrc {
namespace {

// Even a first launch, which loads its kernel, is queued within this time.
constexpr std::chrono::seconds kLongestLaunch{1};

// To a few milliseconds, which takes a fraction of the time of Clock::now().
Duration coarse_time() {
  timespec time{};
  ::clock_gettime(CLOCK_MONOTONIC_COARSE, &time);
  return std::chrono::seconds(time.tv_sec) + std::chrono::nanoseconds(time.tv_nsec);
}

}  // namespace

void RecentFrees::add(Range block) {
  if (frees_.size() == 2 * kMostTemporaries) settle_oldest(kMostTemporaries);
  frees_.push_back({block, std::this_thread::get_id(), coarse_time()});
}

bool RecentFrees::overlaps(Range range) const {
  return std::ranges::any_of(frees_,
                             [&](const Free& free) { return overlap(free.block, range).size > 0; });
}

void RecentFrees::settle_finished() {
  std::erase_if(frees_, [this, old = coarse_time() - kLongestLaunch](const Free& free) {
    const bool finished = free.thread == std::this_thread::get_id() || free.time < old;
    if (finished) settle(free);
    return finished;
  });
}

void RecentFrees::settle(const Free& free) const {
  PoolArena::containing(free.block.start)->set_last_use(free.block, progress_->now());
}

void RecentFrees::settle_oldest(size_t count) {
  const auto end = frees_.begin() + static_cast<ptrdiff_t>(count);
  std::for_each(frees_.begin(), end, [this](const Free& free) { settle(free); });
  frees_.erase(frees_.begin(), end);
}

}  // namespace ipcrc
