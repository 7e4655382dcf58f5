#include "os/event_loop.h"

#include <fcntl.h>
#include <sys/eventfd.h>

#include <algorithm>

#include "os/background_thread.h"
#include "os/interrupt.h"
#include "os/report.h"

namespace ipcrc {
namespace {

int milliseconds_until(Time due) {
  if (due == kNever) return -1;
  const auto left = std::chrono::ceil<std::chrono::milliseconds>(due - Clock::now()).count();
  return static_cast<int>(std::clamp<int64_t>(left, 0, 3'600'000));
}

// The kernel doubles a process's table of descriptors as it fills, and in one with threads each
// doubling waits some 15 ms. Passing many extents would hit several, so grow it once, early.
void grow_descriptor_table(int any) {
  const Descriptor high(::fcntl(any, F_DUPFD_CLOEXEC, 1000));
}

}  // namespace

EventLoop::EventLoop()
    : epoll_(checked(::epoll_create1(EPOLL_CLOEXEC), "create an epoll descriptor")),
      wake_(checked(::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "create an event descriptor")),
      awake_for_(std::chrono::microseconds(usable_cores() >= 4 ? 400 : 0)) {
  watch(wake_.get(), [this] {
    eventfd_t count;
    ::eventfd_read(wake_.get(), &count);
  });
}

void EventLoop::start(Tick tick) {
  thread_ = start_background_thread("ipcrc-service", [this, tick] { run(tick); });
  table_grower_ =
      start_background_thread("ipcrc-start", [this] { grow_descriptor_table(wake_.get()); });
}

void EventLoop::stop() {
  if (table_grower_.joinable()) table_grower_.join();
  if (!thread_.joinable()) return;
  stopping_ = true;
  ::eventfd_write(wake_.get(), 1);
  thread_.join();
}

void EventLoop::watch(int fd, Handler handler) {
  std::lock_guard lock(mutex_);
  control(EPOLL_CTL_ADD, fd, EPOLLIN);
  handlers_[fd] = std::make_shared<Handler>(std::move(handler));
}

void EventLoop::set_events(int fd, uint32_t events) {
  control(EPOLL_CTL_MOD, fd, events);
}

void EventLoop::unwatch(int fd) {
  std::unique_lock lock(mutex_);
  // The handler may own whatever owns `fd`, so it goes last, with no lock held.
  const auto handler = handlers_.extract(fd);
  if (handler) ::epoll_ctl(epoll_.get(), EPOLL_CTL_DEL, fd, nullptr);
  lock.unlock();
}

void EventLoop::wake_by(Time when) {
  if (when >= due_.load() || inherited_) return;
  due_.store(Time::min());
  ::eventfd_write(wake_.get(), 1);
}

void EventLoop::run_signal_handlers() {
  try {
    check_for_interrupt();
  } catch (...) {
    if (::getpid() != pid_) inherited_ = true;
    throw;
  }
}

Time EventLoop::stay_awake() {
  const Time until = Clock::now() + awake_for_;
  awake_until_.store(until, std::memory_order_relaxed);
  return until;
}

int EventLoop::await_events(std::span<epoll_event> events, Time due) {
  const auto wait = [&](int milliseconds) {
    return ::epoll_wait(epoll_.get(), events.data(), static_cast<int>(events.size()), milliseconds);
  };
  while (Clock::now() < std::min(due, awake_until_.load(std::memory_order_relaxed))) {
    if (const int count = wait(0)) return count;
  }
  return wait(milliseconds_until(due));
}

void EventLoop::control(int operation, int fd, uint32_t events) {
  epoll_event event{};
  event.events = events;
  event.data.fd = fd;
  checked(::epoll_ctl(epoll_.get(), operation, fd, &event), "watch a descriptor");
}

void EventLoop::run(const Tick& tick) {
  std::string last_failure;
  while (!stopping_) {
    try {
      turn(tick);
    } catch (const std::exception& error) {
      // Such as running out of descriptors. It may last, so neither spin nor repeat the report.
      if (last_failure != error.what()) report(last_failure = error.what());
      std::this_thread::sleep_for(std::chrono::milliseconds(20));
    }
  }
}

void EventLoop::turn(const Tick& tick) {
  std::exception_ptr failure;
  Time due = Clock::now();
  due_.store(kNever);
  try {
    due = tick();
  } catch (...) {
    failure = std::current_exception();
  }
  due_.store(due);

  // One handler's exception must not starve the others.
  epoll_event events[64];
  const int count = await_events(events, due);
  for (int i = 0; i < count; ++i) {
    std::unique_lock lock(mutex_);
    const int fd = events[i].data.fd;
    const auto entry = handlers_.find(fd);
    if (entry == handlers_.end()) continue;
    const std::shared_ptr<Handler> handler = entry->second;
    lock.unlock();
    try {
      (*handler)();
    } catch (...) {
      failure = std::current_exception();
    }
  }
  if (std::exchange(backs_off_, false)) std::this_thread::sleep_for(kPollStep);
  if (failure) std::rethrow_exception(failure);
}

}  // namespace ipcrc
