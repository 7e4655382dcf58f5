#include "heap/recent_frees.h"

namespace ipcrc {
namespace {

// Even a first launch, which loads its kernel, is queued within this time.
constexpr std::chrono::seconds kLongestLaunch{1};

}  // namespace

void RecentFrees::add(Range block) {
  if (frees_.size() == 2 * kMostTemporaries) stamp_oldest(kMostTemporaries);
  frees_.push_back({block, std::this_thread::get_id(), coarse_time()});
}

bool RecentFrees::overlaps(Range range) const {
  return std::ranges::any_of(frees_,
                             [&](const Free& free) { return overlap(free.block, range).size > 0; });
}

void RecentFrees::stamp_finished() {
  if (frees_.empty()) return;
  std::erase_if(frees_, [this, old = coarse_time() - kLongestLaunch](const Free& free) {
    const bool finished = free.thread == std::this_thread::get_id() || free.time < old;
    if (finished) stamp(free);
    return finished;
  });
}

void RecentFrees::stamp(const Free& free) const {
  PoolArena::containing(free.block.start)->set_last_use(free.block, progress_->now());
}

void RecentFrees::stamp_oldest(size_t count) {
  const auto end = frees_.begin() + static_cast<ptrdiff_t>(count);
  std::for_each(frees_.begin(), end, [this](const Free& free) { stamp(free); });
  frees_.erase(frees_.begin(), end);
}

}  // namespace ipcrc
