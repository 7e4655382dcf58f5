// Lets threads of several processes wait for a change to the memory that they share. It lies in
// that memory, as zeros at first, and no death can leave it in a state that holds anybody up.
#pragma once

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <climits>

#include "os/units.h"

namespace ipcrc {

// Sequentially consistent: a waiter counts itself and then reads the count of changes, and a
// notifier does the reverse.
class SharedEvent {
 public:
  // Read this before looking at what is awaited.
  uint32_t changes() const { return changes_.load(); }

  void notify_all() {
    changes_.fetch_add(1);
    if (waiters_.load() != 0) ::syscall(SYS_futex, &changes_, FUTEX_WAKE, INT_MAX);
  }

  // Returns after a change since `seen`, a signal, or `most`.
  void wait(uint32_t seen, Duration most) {
    const auto nanoseconds = std::chrono::nanoseconds(std::max(most, Duration::zero())).count();
    const timespec timeout{nanoseconds / 1'000'000'000, nanoseconds % 1'000'000'000};
    waiters_.fetch_add(1);
    ::syscall(SYS_futex, &changes_, FUTEX_WAIT, seen, &timeout);
    waiters_.fetch_sub(1);
  }

 private:
  std::atomic<uint32_t> changes_;
  // Too high after a waiter's death, which only costs a system call.
  std::atomic<uint32_t> waiters_;
};

}  // namespace ipcrc
