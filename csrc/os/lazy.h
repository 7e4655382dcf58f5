// Objects that are made at first use, and found without a lock after that.
#pragma once

#include <atomic>
#include <memory>

#include "os/mutex.h"

namespace ipcrc {

// Made at most once, under a lock of rank `kRank`.
template <class T, LockRank kRank = LockRank::kStarting>
class Lazy {
 public:
  // Acquire: pairs with the release in make_once().
  T* get() const { return published_.load(std::memory_order_acquire); }

  // `make` returns a unique_ptr. If it throws, the next call tries again.
  template <class Make>
  T& get_or(Make make) {
    T* made = get();
    return made != nullptr ? *made : make_once(make);
  }

 private:
  template <class Make>
  [[gnu::noinline]] T& make_once(Make make) {
    std::lock_guard lock(mutex_);
    if (!owned_) owned_ = make();
    published_.store(owned_.get(), std::memory_order_release);
    return *owned_;
  }

  std::atomic<T*> published_ = nullptr;
  Mutex<kRank> mutex_;
  std::unique_ptr<T> owned_;
};

// One for each process. It is never destroyed, since tensors may be freed at any point of the exit.
// There is no lock that a fork could catch held, so two threads may both make one, and one loses.
template <class T>
class PerProcess {
 public:
  // Acquire: pairs with the exchange in publish().
  T* get() const { return current_.load(std::memory_order_acquire); }

  template <class Make>
  T& get_or(Make make) {
    T* made = get();
    return made != nullptr ? *made : publish(make());
  }

  // For a forked child, which leaks its parent's. Returns whether there was one.
  bool forget() noexcept {
    return current_.exchange(nullptr, std::memory_order_relaxed) != nullptr;
  }

 private:
  T& publish(std::unique_ptr<T> made) {
    T* first = nullptr;
    const bool won = current_.compare_exchange_strong(first, made.get(), std::memory_order_acq_rel);
    return won ? *made.release() : *first;
  }

  std::atomic<T*> current_ = nullptr;
};

}  // namespace ipcrc
