// For how long a process leaves the copying to one that has the backup pinned already, since
// pinning takes ten times as long as copying. Not thread-safe.
#pragma once

#include "os/units.h"

namespace ipcrc {

class HeadStart {
 public:
  static constexpr Duration kLength = std::chrono::milliseconds(50);

  explicit HeadStart(Time began) : since_(began) {}

  // The pinned process may save in several rounds, so a new high in `saved` extents renews it.
  bool lasts(size_t saved, Time now) {
    if (saved > most_saved_) most_saved_ = saved, since_ = now;
    return now - since_ < kLength;
  }

 private:
  Time since_;
  size_t most_saved_ = 0;
};

}  // namespace ipcrc
