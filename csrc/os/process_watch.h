// Says when a peer's kernels have stopped for good.
//
// A closed socket does not: a killed process closes its sockets at once, and its kernels go on
// writing for a tenth of a second or more, until it has really exited. Nor does the exit, if a
// child keeps its GPU contexts (os/context_lock.h).
#pragma once

#include <sys/types.h>

#include <atomic>
#include <optional>

#include "os/context_lock.h"
#include "os/mutex.h"
#include "os/units.h"

namespace ipcrc {

// Thread-safe.
class ProcessWatch {
 public:
  // How long after its socket closes a process counts as exited, if nothing better is known. That
  // is so after an exec, or with neither a pidfd nor an entry in /proc.
  static constexpr Duration kGrace = std::chrono::seconds(5);

  // What a peer needs in order to watch a process. The pidfd is missing where the kernel has none
  // (gVisor, Linux before 5.3).
  struct Handles {
    static Handles of_this_process();

    Descriptor pidfd = {};
    Descriptor device = {};
  };

  // What tells a process from all others, for a peer that has no connection to it.
  struct Identity {
    static Identity of_this_process();

    int64_t pid = 0;
    // Both are 0 if /proc does not say.
    uint64_t pid_namespace = 0;
    uint64_t started = 0;
  };

  // For a process that is known to be ending: it counts as having hung up.
  ProcessWatch(const Identity& identity, uint64_t name);
  // `pid` is in our namespace, or 0 if it can't be seen from here.
  ProcessWatch(Handles handles, uint64_t name, pid_t pid, Duration grace = kGrace);

  // Readable once the process has exited, or -1. It may be closed any time after note_hang_up().
  int pidfd() const;

  void note_hang_up();
  // Relaxed: the time publishes nothing else.
  bool hung_up() const { return hung_up_at_.load(std::memory_order_relaxed) != kNever; }
  bool exited() const;
  // Whether the process is stopped, as by SIGSTOP. False if its entry in /proc can't be read from
  // here.
  bool is_seen_stopped() const;
  // Whether the process has exited and its kernels have stopped. After the hang-up, a true answer
  // closes the descriptors.
  bool gone() const;
  // Whether gone() last found that a child keeps the process's GPU contexts, as it may for ever.
  bool outlived() const;
  // When to ask gone() again, after the hang-up.
  Time next_poll() const;

 private:
  // These need the lock.
  bool find_exit() const;
  bool contexts_ended() const;

  const pid_t pid_;
  const Duration grace_;
  // The process's start time, which tells it from a later one with its PID.
  std::optional<uint64_t> started_;
  std::atomic<Time> hung_up_at_ = kNever;

  mutable LeafMutex mutex_;
  mutable Descriptor pidfd_;
  mutable ContextProbe contexts_;
  mutable bool exited_ = false;
  mutable bool gone_ = false;
  mutable bool outlived_ = false;
  // When the context lock was first found to be gone, if it had outlived the process.
  mutable Time unlocked_at_ = kNever;
};

}  // namespace ipcrc
