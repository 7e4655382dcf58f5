// The lock of one stream's pools, which every allocation and free takes.
//
// Releasing it is a plain store, where std::mutex needs a second atomic exchange to find sleepers.
// So nobody is woken. A waiter spins for about as long as an allocation takes, and then naps, since
// the holder is then in the driver or off its core.
#pragma once

#include <atomic>
#include <chrono>
#include <thread>

#include "os/mutex.h"

namespace ipcrc {

class StreamLock {
 public:
  // Acquire: pairs with the release in unlock().
  void lock() {
    while (locked_.exchange(true, std::memory_order_acquire)) [[unlikely]] {
      wait();
    }
  }
  // Gives up where lock() would nap.
  bool try_lock() {
    for (int spins = kSpins; spins > 0; --spins) {
      if (!locked_.load(std::memory_order_relaxed) &&
          !locked_.exchange(true, std::memory_order_acquire)) {
        return true;
      }
    }
    return false;
  }
  void unlock() { locked_.store(false, std::memory_order_release); }

 private:
  static constexpr int kSpins = 1000;

  [[gnu::noinline]] void wait() const {
    for (int spins = kSpins; locked_.load(std::memory_order_relaxed);) {
      if (spins > 0) {
        --spins;
      } else {
        std::this_thread::sleep_for(std::chrono::microseconds(1));
      }
    }
  }

  std::atomic<bool> locked_ = false;
};

using StreamMutex = Mutex<LockRank::kStreamPools, StreamLock>;

}  // namespace ipcrc
