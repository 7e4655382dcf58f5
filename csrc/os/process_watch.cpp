#include "os/process_watch.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <cinttypes>
#include <cstdio>
#include <cstring>
#include <string>

#include "os/event_loop.h"

namespace ipcrc {
namespace {

// The kernel drops a file's locks just before the driver releases the file and stops the kernels.
constexpr Duration kContextTeardown = std::chrono::milliseconds(500);
constexpr Duration kOutlivedStep = std::chrono::milliseconds(50);

struct ProcStatus {
  enum class State { kUnknown, kRunning, kExiting, kExited };

  State state = State::kUnknown;
  uint64_t started = 0;
  bool stopped = false;
};

// A container may have been given another namespace's /proc.
bool proc_is_ours() {
  char self[32] = {};
  return ::readlink("/proc/self", self, sizeof(self) - 1) > 0 && self == std::to_string(::getpid());
}

ProcStatus read_proc_status(pid_t pid) {
  using State = ProcStatus::State;
  const std::string path = "/proc/" + std::to_string(pid) + "/stat";
  const Descriptor file(::open(path.c_str(), O_RDONLY | O_CLOEXEC));
  char text[1024] = {};
  if (!file || ::read(file.get(), text, sizeof(text) - 1) < 0) {
    return {errno == ENOENT || errno == ESRCH ? State::kExited : State::kUnknown};
  }
  // The fields of proc_pid_stat(5) after the name, which may hold any character.
  const char* fields = std::strrchr(text, ')');
  char letter = 0;
  unsigned flags = 0;
  long threads = 0;
  uint64_t started = 0;
  if (fields == nullptr ||
      std::sscanf(
          fields,
          ") %c %*s %*s %*s %*s %*s %u %*s %*s %*s %*s %*s %*s %*s %*s %*s %*s %ld %*s %" SCNu64,
          &letter, &flags, &threads, &started) != 4) {
    return {};
  }
  constexpr unsigned kExitingFlag = 0x4;
  const bool zombie = letter == 'Z' || letter == 'X';
  // The first thread turns zombie while the last one may still be shutting the GPU down.
  if (zombie && threads <= 1) return {State::kExited, started};
  return {zombie || (flags & kExitingFlag) ? State::kExiting : State::kRunning, started,
          letter == 'T' || letter == 't'};
}

}  // namespace

ProcessWatch::Handles ProcessWatch::Handles::of_this_process() {
  // The same number on every architecture; older C libraries lack its name.
  constexpr long kPidfdOpen = 434;
  return {Descriptor(static_cast<int>(::syscall(kPidfdOpen, ::getpid(), 0))),
          ContextProbe::open_device()};
}

ProcessWatch::Identity ProcessWatch::Identity::of_this_process() {
  struct stat space;
  if (!proc_is_ours() || ::stat("/proc/self/ns/pid", &space) != 0) return {::getpid()};
  return {::getpid(), space.st_ino, read_proc_status(::getpid()).started};
}

ProcessWatch::ProcessWatch(const Identity& identity, uint64_t name)
    : pid_(static_cast<pid_t>(identity.pid)),
      grace_(kGrace),
      hung_up_at_(Clock::now()),
      contexts_(ContextProbe::open_device(), name) {
  const uint64_t ours = Identity::of_this_process().pid_namespace;
  if (ours != 0 && ours == identity.pid_namespace) started_ = identity.started;
}

ProcessWatch::ProcessWatch(Handles handles, uint64_t name, pid_t pid, Duration grace)
    : pid_(pid),
      grace_(grace),
      pidfd_(std::move(handles.pidfd)),
      contexts_(std::move(handles.device), name) {
  if (pid <= 0 || !proc_is_ours()) return;
  const ProcStatus status = read_proc_status(pid);
  if (status.state == ProcStatus::State::kRunning) started_ = status.started;
}

void ProcessWatch::note_hang_up() {
  Time never = kNever;
  hung_up_at_.compare_exchange_strong(never, Clock::now(), std::memory_order_relaxed);
}

bool ProcessWatch::is_seen_stopped() const {
  if (!started_) return false;
  const ProcStatus status = read_proc_status(pid_);
  return status.stopped && status.started == *started_;
}

int ProcessWatch::pidfd() const {
  std::lock_guard lock(mutex_);
  return pidfd_.get();
}

bool ProcessWatch::exited() const {
  std::lock_guard lock(mutex_);
  return exited_ = exited_ || find_exit();
}

bool ProcessWatch::gone() const {
  if (!exited()) return false;
  std::lock_guard lock(mutex_);
  gone_ = gone_ || contexts_ended();
  // The records of an ended owner stay for as long as its tensors do.
  if (gone_ && hung_up()) {
    pidfd_ = {};
    contexts_ = {};
  }
  return gone_;
}

bool ProcessWatch::outlived() const {
  std::lock_guard lock(mutex_);
  return outlived_ && unlocked_at_ == kNever;
}

Time ProcessWatch::next_poll() const {
  return Clock::now() + (outlived() ? kOutlivedStep : EventLoop::kPollStep);
}

bool ProcessWatch::contexts_ended() const {
  if (unlocked_at_ == kNever) {
    if (contexts_.locked()) {
      outlived_ = true;
      return false;
    }
    if (!outlived_) return true;
    unlocked_at_ = Clock::now();
  }
  return Clock::now() - unlocked_at_ >= kContextTeardown;
}

bool ProcessWatch::find_exit() const {
  using State = ProcStatus::State;
  pollfd exit{pidfd_.get(), POLLIN, 0};
  if (pidfd_ && ::poll(&exit, 1, 0) > 0) return true;
  if (!hung_up()) return false;
  if (started_) {
    const ProcStatus status = read_proc_status(pid_);
    const bool known = status.state != State::kUnknown;
    if (known && (status.state == State::kExited || status.started != *started_)) return true;
    if (status.state == State::kExiting) return false;
  }
  return Clock::now() - hung_up_at_.load(std::memory_order_relaxed) >= grace_;
}

}  // namespace ipcrc
