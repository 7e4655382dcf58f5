// A thread that runs a function at the times that are asked for, and otherwise sleeps.
#pragma once

#include <atomic>
#include <functional>
#include <thread>

#include "os/mutex.h"
#include "os/units.h"

namespace ipcrc {

class TimerThread {
 public:
  // A round may be waiting for a kernel that never ends.
  static constexpr Duration kPatienceAtExit = std::chrono::seconds(5);

  // `round` returns when it should run next, or kNever.
  TimerThread(const char* name, std::function<Time()> round)
      : name_(name), round_(std::move(round)) {}
  ~TimerThread();

  // A round begins after this call, and by `time`. The first call starts the thread.
  void run_by(Time time);
  // No round begins after this. It waits for one that is running, up to `patience`.
  void stop(Duration patience);

 private:
  void run();

  const char* const name_;
  const std::function<Time()> round_;

  LeafMutex mutex_;
  Condition changed_;
  // Written under the lock. Relaxed: a caller has left its work under a lock that the round takes,
  // so either the round sees the work, or the caller sees the reset that came before that round.
  std::atomic<Time> next_ = kNever;
  bool in_round_ = false;
  bool stopped_ = false;
  std::thread thread_;
};

}  // namespace ipcrc
