#include "os/timer_thread.h"

#include "os/background_thread.h"
#include "os/report.h"

namespace ipcrc {

TimerThread::~TimerThread() {
  stop(Duration::zero());
  if (thread_.joinable()) thread_.join();
}

void TimerThread::run_by(Time time) {
  if (next_.load(std::memory_order_relaxed) <= time) return;
  std::lock_guard lock(mutex_);
  if (stopped_ || next_.load(std::memory_order_relaxed) <= time) return;
  if (!thread_.joinable()) thread_ = start_background_thread(name_, [this] { run(); });
  next_.store(time, std::memory_order_relaxed);
  changed_.notify_all();
}

void TimerThread::stop(Duration patience) {
  std::unique_lock lock(mutex_);
  stopped_ = true;
  changed_.notify_all();
  changed_.wait_for(lock, patience, [this] { return !in_round_; });
}

void TimerThread::run() {
  std::unique_lock lock(mutex_);
  while (!stopped_) {
    if (const Time due = next_.load(std::memory_order_relaxed); Clock::now() < due) {
      if (due == kNever) {
        changed_.wait(lock);
      } else {
        changed_.wait_until(lock, due);
      }
      continue;
    }
    next_.store(kNever, std::memory_order_relaxed);
    in_round_ = true;
    lock.unlock();
    Time next = kNever;
    try {
      next = round_();
    } catch (const std::exception& error) {
      report(std::string(name_) + ": " + error.what());
    }
    lock.lock();
    in_round_ = false;
    next_.store(std::min(next, next_.load(std::memory_order_relaxed)), std::memory_order_relaxed);
    changed_.notify_all();
  }
}

}  // namespace ipcrc
