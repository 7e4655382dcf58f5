// Decides when idle pinned memory goes back to the system, and how much. Not thread-safe.
//
// Only what has stayed idle above the limit for a while goes. That while doubles each time that the
// program soon needs such memory again, so a loop which frees and pins much settles on keeping it.
#pragma once

#include <algorithm>
#include <utility>

#include "os/units.h"

namespace ipcrc {

class IdleWatch {
 public:
  static constexpr Duration kLeastPatience = std::chrono::milliseconds(250);
  static constexpr Duration kMostPatience = std::chrono::seconds(32);

  explicit IdleWatch(size_t limit) : limit_(limit) {}

  size_t limit() const { return limit_; }
  // When take_excess() may next give anything.
  Time due() const { return due_; }

  // For each change of the idle bytes. Returns whether that has begun a watch.
  template <class Now>
  bool note(size_t idle, Now now) {
    const bool begins = idle > limit_ && due_ == kNever;
    least_idle_ = begins ? idle : std::min(least_idle_, idle);
    if (begins) due_ = now() + patience_;
    if (idle <= limit_) due_ = kNever;
    return begins;
  }

  // If the watch is over, ends it and returns the bytes above the limit that were idle throughout.
  size_t take_excess(Time now) {
    if (now < due_) return 0;
    due_ = kNever;
    return least_idle_ - limit_;
  }

  void trimmed(size_t extent_size, Time now) {
    largest_trimmed_ = std::max(largest_trimmed_, extent_size);
    trimmed_at_ = now;
  }

  void grew_for(size_t size, Time now) {
    if (size > largest_trimmed_) return;
    largest_trimmed_ = 0;
    const bool soon = now - trimmed_at_ < 2 * kMostPatience;
    patience_ = soon ? std::min(2 * patience_, kMostPatience) : kLeastPatience;
  }

 private:
  size_t limit_;
  Duration patience_ = kLeastPatience;
  Time due_ = kNever;
  size_t least_idle_ = 0;
  // Since the heap last grew for a block that one of them could have held.
  size_t largest_trimmed_ = 0;
  Time trimmed_at_;
};

}  // namespace ipcrc
