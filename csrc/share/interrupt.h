// Lets Ctrl-C end a wait for a peer.
#pragma once

#include <algorithm>
#include <condition_variable>

#include "driver/units.h"

namespace ipcrc {

// `check` runs the program's signal handlers, and throws what they raise. It is called on the main
// thread only, with no lock of ours held.
void set_interrupt_check(void (*check)());
void check_for_interrupt();

inline constexpr Duration kInterruptStep = std::chrono::milliseconds(20);

// As condition_variable::wait_until. If it throws, `lock` is unlocked.
template <class Done>
bool wait_interruptibly(std::condition_variable& changed, std::unique_lock<std::mutex>& lock,
                        Time deadline, Done done) {
  while (!changed.wait_until(lock, std::min(deadline, Clock::now() + kInterruptStep), done)) {
    if (Clock::now() >= deadline) return false;
    lock.unlock();
    check_for_interrupt();
    lock.lock();
  }
  return true;
}

// For waits inside the allocator, whose callers hold locks under which no handler of the program's
// may run. Returns false if SIGINT arrives. Python raises it once the call has returned.
bool sleep_unless_interrupted(Duration duration);

}  // namespace ipcrc
