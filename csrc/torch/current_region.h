// The region in which the calling thread allocates.
#pragma once

#include <algorithm>
#include <stdexcept>

#include "torch/compat/inherited_region.h"

namespace ipcrc {

class CurrentRegion {
 public:
  // While no thread is inside a region, this is one load.
  static const Region& get() {
    if (entered_.load(std::memory_order_relaxed) == 0) [[likely]] {
      return kDefaultRegion;
    }
    const Region* region = own_ ? own_ : inherited_region();
    return region ? *region : kDefaultRegion;
  }

  static void enter(const Region& region) {
    if (stack().empty()) outermost_inherited_ = inherited_region();
    stack().push_back(&region);
    entered_.fetch_add(1, std::memory_order_relaxed);
    follow_stack();
  }

  // Ends the thread's latest entry into `region`. Generators and coroutines may leave in any order.
  static void leave(const Region& region) {
    const auto entry = std::find(stack().rbegin(), stack().rend(), &region);
    if (entry == stack().rend()) {
      throw std::runtime_error(
          "this thread is not inside the region that it leaves. A region is for one thread: leave "
          "it on the one that entered it.");
    }
    stack().erase(std::next(entry).base());
    entered_.fetch_sub(1, std::memory_order_relaxed);
    follow_stack();
  }

 private:
  static std::vector<const Region*>& stack() {
    thread_local std::vector<const Region*> entered;
    return entered;
  }

  static void follow_stack() {
    own_ = stack().empty() ? nullptr : stack().back();
    if (inherited_region_check.passes()) set_inherited_region(own_ ? own_ : outermost_inherited_);
  }

  // Relaxed: autograd's threads get their work through a lock.
  static inline std::atomic<size_t> entered_ = 0;
  // The top of the stack, which is quicker to ask than PyTorch's table.
  static inline thread_local const Region* own_ = nullptr;
  // What that table had when the stack was last empty.
  static inline thread_local const Region* outermost_inherited_ = nullptr;
};

}  // namespace ipcrc
