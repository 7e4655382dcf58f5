// The blocks that a stream has freed since its last large allocation. Used under the stream's lock.
//
// An extension may free a temporary before it launches a kernel on it, as with
// `x.contiguous().data_ptr()`. That works on the stock allocator, since only the stream's next
// allocation can reuse the block. So such a free counts as the block's last use only once it is
// *stamped* with an epoch: at that allocation, when its thread does something else, or after a
// second.
#pragma once

#include <thread>
#include <vector>

#include "heap/pool_arena.h"

namespace ipcrc {

class RecentFrees {
 public:
  explicit RecentFrees(const StreamProgress* progress) : progress_(progress) {
    frees_.reserve(2 * kMostTemporaries);
  }

  // `block` lies in an arena that transfers. Never throws.
  void add(Range block);
  bool overlaps(Range range) const;

  void stamp_all() {
    if (!frees_.empty()) stamp_oldest(frees_.size());
  }
  // Those of the calling thread, and those that are old.
  void stamp_finished();

 private:
  // Of one launch. Earlier frees may be stamped to make room.
  static constexpr size_t kMostTemporaries = 16;

  struct Free {
    Range block;
    std::thread::id thread;
    Duration time;
  };

  void stamp(const Free& free) const;
  void stamp_oldest(size_t count);

  const StreamProgress* const progress_;
  std::vector<Free> frees_;
};

}  // namespace ipcrc
