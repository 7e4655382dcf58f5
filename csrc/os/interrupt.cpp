#include "os/interrupt.h"

#include <poll.h>
#include <signal.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <stdexcept>

namespace ipcrc {
namespace {

// Relaxed: a pointer to a function publishes no data.
std::atomic<void (*)()> interrupt_check = nullptr;

}  // namespace

void set_interrupt_check(void (*check)()) {
  interrupt_check.store(check, std::memory_order_relaxed);
}

void check_for_interrupt() {
  const auto check = interrupt_check.load(std::memory_order_relaxed);
  const pid_t pid = ::getpid();
  if (check == nullptr || ::syscall(SYS_gettid) != pid) return;
  check();
  if (::getpid() == pid) return;
  // Not a ShareError, after which a caller may go on to ask another peer.
  throw std::logic_error(
      "a signal handler forked while this call waited for a peer, and only the parent "
      "can finish it. Make the call again in the child.");
}

bool sleep_unless_interrupted(Duration duration) {
  // No other signal may end the sleep: SIGCHLD comes just when a holder dies.
  sigset_t before, blocked;
  ::pthread_sigmask(SIG_BLOCK, nullptr, &before);
  sigfillset(&blocked);
  if (!sigismember(&before, SIGINT)) sigdelset(&blocked, SIGINT);
  const auto nanoseconds = std::chrono::nanoseconds(duration).count();
  const timespec timeout{nanoseconds / 1'000'000'000, nanoseconds % 1'000'000'000};
  return ::ppoll(nullptr, 0, &timeout, &blocked) == 0;
}

}  // namespace ipcrc
