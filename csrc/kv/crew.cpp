#include "kv/crew.h"

#include <algorithm>
#include <exception>
#include <optional>
#include <vector>

#include "kv/limits.h"
#include "kv/paging.h"
#include "os/background_thread.h"
#include "os/fork.h"

namespace ipcrc::kv {
namespace {

// The rest of the cores stay free for other callers, and for whatever makes or uses the rows.
constexpr size_t kMostThreads = 4;
// These mostly sleep. They overlap the faults that LMDB takes in its own pages.
constexpr size_t kColdThreads = 16;

// Callers and helpers in the whole process. Relaxed: it is only a hint.
std::atomic<size_t> threads_at_work = 0;

constexpr ForkHandlers kForgetThreads{.in_child = []() noexcept { threads_at_work = 0; }};
[[maybe_unused]] const bool forgets_threads =
    (on_fork(ForkStage::kTableThreads, kForgetThreads), true);

size_t idle_cores() {
  const size_t cores = usable_cores();
  return cores - std::min(cores, threads_at_work.load(std::memory_order_relaxed));
}

class Shift {
 public:
  Shift(size_t count, const std::function<void(size_t)>& work) : count_(count), work_(work) {
    threads_at_work.fetch_add(1, std::memory_order_relaxed);
  }

  // False when there is no more to do.
  bool work_once() noexcept {
    const size_t number = next_.fetch_add(1, std::memory_order_relaxed);
    if (number >= count_) return false;
    try {
      work_(number);
    } catch (...) {
      next_.store(count_, std::memory_order_relaxed);
      if (!has_failed_.exchange(true, std::memory_order_relaxed)) error_ = std::current_exception();
    }
    return true;
  }

  // If a thread can't be started, the others do its share.
  void grow_to(size_t threads) noexcept {
    const size_t left = count_ - std::min(count_, next_.load(std::memory_order_relaxed));
    try {
      while (helpers_.size() + 1 < std::min(threads, left)) {
        if (!affordable_) affordable_ = affordable_threads();
        if (helpers_.size() >= *affordable_) return;
        helpers_.reserve(kColdThreads);
        helpers_.push_back(start_background_thread("ipcrc-kv", [this] {
          while (work_once()) {
          }
        }));
        threads_at_work.fetch_add(1, std::memory_order_relaxed);
      }
    } catch (const std::exception&) {
    }
  }

  void finish() {
    for (std::thread& helper : helpers_) helper.join();
    threads_at_work.fetch_sub(helpers_.size() + 1, std::memory_order_relaxed);
    if (error_) std::rethrow_exception(error_);
  }

 private:
  const size_t count_;
  const std::function<void(size_t)>& work_;
  std::vector<std::thread> helpers_;
  std::optional<size_t> affordable_;
  // Relaxed: starting and joining a helper order all else.
  std::atomic<size_t> next_ = 0;
  std::atomic<bool> has_failed_ = false;
  std::exception_ptr error_;
};

}  // namespace

void Crew::for_each(size_t count, size_t threads, const std::function<void(size_t)>& work) {
  // Earlier reads were not this work's.
  has_waited_for_disk();
  Shift shift(count, work);
  if (std::min(threads, count) > 1) {
    shift.grow_to(std::min({threads, kMostThreads, 1 + idle_cores()}));
  }
  do {
    if (is_cold()) shift.grow_to(kColdThreads);
  } while (shift.work_once());
  shift.finish();
}

bool Crew::is_cold() {
  if (is_cold_.load(std::memory_order_relaxed)) return true;
  if (!has_waited_for_disk()) return false;
  is_cold_.store(true, std::memory_order_relaxed);
  return true;
}

}  // namespace ipcrc::kv
