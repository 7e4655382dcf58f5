// The region in which the calling thread allocates.
#pragma once

#include <algorithm>
#include <stdexcept>

#include "torch/compat/inherited_region.h"

namespace ipcrc {

class CurrentRegion {
 public:
  // While no thread is inside a region, this is two loads.
  static const Region& get() {
    if (entered_.load(std::memory_order_relaxed) == 0) [[likely]] {
      return *default_.load(std::memory_order_relaxed);
    }
    const Region* region = own_ ? own_ : inherited_region();
    if (region == nullptr && !is_exempt_) region = outermost_.load(std::memory_order_acquire);
    return region ? *region : *default_.load(std::memory_order_relaxed);
  }

  // The same for empty() and share(), whose memory PyTorch's settings have no say in.
  static const Region& for_our_calls() {
    const Region& region = get();
    return &region == &kClassicDefaultRegion && !always_classic_ ? kDefaultRegion : region;
  }

  // Call this at the import, if at all.
  static void make_default_always_classic() {
    always_classic_ = true;
    set_default_classic(true);
  }
  static void set_default_classic(bool classic) {
    default_.store(classic || always_classic_ ? &kClassicDefaultRegion : &kDefaultRegion,
                   std::memory_order_relaxed);
  }

  // The same without torch_memory_saver's regions. Those have only what the thread itself
  // allocates, since a program that is written for that package expects no more to be paused.
  static const Region& without_saver() {
    if (entered_.load(std::memory_order_relaxed) == 0) [[likely]] {
      return kDefaultRegion;
    }
    const Region* region = stack().empty() ? inherited_region() : passed_on();
    return region ? *region : kDefaultRegion;
  }

  static void enter(const Region& region) {
    if (stack().empty()) outermost_inherited_ = inherited_region();
    stack().push_back({&region});
    entered_.fetch_add(1, std::memory_order_relaxed);
    follow_stack();
  }

  // Ends the thread's latest entry into `region`. Generators and coroutines may leave in any order.
  static void leave(const Region& region) {
    const auto entry = std::find_if(stack().rbegin(), stack().rend(),
                                    [&](const Entry& one) { return one.region == &region; });
    if (entry == stack().rend()) {
      throw std::runtime_error(
          "this thread is not inside the region that it leaves. A region is for one thread: leave "
          "it on the one that entered it.");
    }
    stack().erase(std::next(entry).base());
    entered_.fetch_sub(1, std::memory_order_relaxed);
    follow_stack();
  }

  // Says that the thread's latest entry is one of torch_memory_saver's. If that is the default
  // region, the thread allocates as it would without that package.
  static void mark_as_savers() {
    stack().at(stack().size() - 1).is_savers = true;
    follow_stack();
  }

  // From now on, every thread that is inside no region allocates in torch_memory_saver's `region`.
  static void enter_with_whole_process(const Region& region) {
    outermost_.store(&region, std::memory_order_release);
    entered_.fetch_add(1, std::memory_order_relaxed);
  }

 private:
  struct Entry {
    const Region* region;
    bool is_savers = false;
  };

  static std::vector<Entry>& stack() {
    thread_local std::vector<Entry> entered;
    return entered;
  }

  // What the thread's backward passes inherit.
  static const Region* passed_on() {
    const auto entry = std::find_if(stack().rbegin(), stack().rend(),
                                    [](const Entry& one) { return !one.is_savers; });
    return entry == stack().rend() ? outermost_inherited_ : entry->region;
  }

  static void follow_stack() {
    own_ = stack().empty() ? nullptr : stack().back().region;
    is_exempt_ = own_ == &kDefaultRegion && stack().back().is_savers;
    if (is_exempt_) own_ = passed_on();
    if (inherited_region_check.passes()) set_inherited_region(passed_on());
  }

  // Relaxed: autograd's threads get their work through a lock.
  static inline std::atomic<size_t> entered_ = 0;
  // The release in enter_with_whole_process() pairs with the acquire in get().
  static inline std::atomic<const Region*> outermost_ = nullptr;
  // Relaxed: it points to a constant.
  static inline std::atomic<const Region*> default_ = &kDefaultRegion;
  static inline bool always_classic_ = false;
  // The top of the stack, which is quicker to ask than PyTorch's table.
  static inline thread_local const Region* own_ = nullptr;
  // Whether the thread has left the region of the whole process.
  static inline thread_local bool is_exempt_ = false;
  // What that table had when the stack was last empty.
  static inline thread_local const Region* outermost_inherited_ = nullptr;
};

}  // namespace ipcrc
