// Says when a peer's kernels have stopped for good.
//
// A closed socket does not: a killed process closes its sockets at once, and its kernels go on
// writing for a tenth of a second or more, until it has really exited.
#pragma once

#include <sys/types.h>

#include <atomic>
#include <optional>

#include "driver/descriptor.h"
#include "driver/units.h"

namespace ipcrc {

class ProcessWatch {
 public:
  // How long after its socket closes a process counts as gone, if nothing better is known. That is
  // so after an exec, or with neither a pidfd nor an entry in /proc.
  static constexpr Duration kGrace = std::chrono::seconds(5);

  // Empty where the kernel has no pidfds (gVisor, Linux before 5.3).
  static Descriptor own_pidfd();

  // `pidfd` may be empty. `pid` is in our namespace, or 0 if it can't be seen from here.
  ProcessWatch(Descriptor pidfd, pid_t pid, Duration grace = kGrace);

  const Descriptor& pidfd() const { return pidfd_; }

  // Thread-safe. Relaxed: the time publishes nothing else.
  void note_hang_up();
  bool hung_up() const { return hung_up_at_.load(std::memory_order_relaxed) != kNever; }
  bool gone() const;

 private:
  const Descriptor pidfd_;
  const pid_t pid_;
  const Duration grace_;
  // Tells the process from a later one with its PID.
  std::optional<uint64_t> started_;
  std::atomic<Time> hung_up_at_ = kNever;
};

}  // namespace ipcrc
