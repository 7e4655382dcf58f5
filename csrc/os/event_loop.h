// An epoll loop over this process's sockets and timers. Its thread, the service thread, never takes
// the GIL.
#pragma once

#include <sys/epoll.h>
#include <unistd.h>

#include <atomic>
#include <functional>
#include <map>
#include <memory>
#include <span>
#include <thread>

#include "os/descriptor.h"
#include "os/mutex.h"
#include "os/units.h"

namespace ipcrc {

class EventLoop {
 public:
  // Must not block, and may be called when there is nothing to do.
  using Handler = std::function<void()>;
  // Runs after every wake-up, and returns the time by which it must run again.
  using Tick = std::function<Time()>;
  // The interval for anything that has to be polled.
  static constexpr Duration kPollStep = std::chrono::milliseconds(1);

  EventLoop();
  ~EventLoop() { stop(); }

  void start(Tick tick);
  void stop();

  // Thread-safe. The handler runs while `fd` is readable or has hung up.
  void watch(int fd, Handler handler);
  // From now on the handler runs for `events` instead: EPOLLIN, EPOLLOUT or both.
  void set_events(int fd, uint32_t events);
  // Call this before closing `fd`.
  void unwatch(int fd);
  // Makes the tick run no later than `when`.
  void wake_by(Time when);

  // Extents are fetched in bursts, and waking a thread takes as long as exporting one. After this
  // the thread polls for a moment instead of sleeping, if there are cores to spare. Returns the
  // time at which the polling ends.
  Time stay_awake();
  // For a handler that could not send to a writable socket. That happens while this user has too
  // many descriptors in flight, and no event says when it ends. The next turn comes kPollStep
  // later.
  void back_off() { backs_off_ = true; }

  // As check_for_interrupt(). If a handler forks, the child unwinds the same call, and inherited()
  // then keeps it from its parent's records, which are not mapped there.
  void run_signal_handlers();
  bool inherited() const { return inherited_; }

 private:
  void run(const Tick& tick);
  void turn(const Tick& tick);
  int await_events(std::span<epoll_event> events, Time due);
  void control(int operation, int fd, uint32_t events);

  const Descriptor epoll_;
  const Descriptor wake_;
  LeafMutex mutex_;
  std::map<int, std::shared_ptr<Handler>> handlers_;
  // When the next tick is due. kNever during a tick, which may miss a change made meanwhile.
  // Sequentially consistent: a caller changes what the tick looks at, and then reads this.
  std::atomic<Time> due_ = kNever;
  std::atomic<bool> stopping_ = false;
  const Duration awake_for_;
  // Relaxed: it orders nothing.
  std::atomic<Time> awake_until_ = Time::min();
  // Only the service thread uses it.
  bool backs_off_ = false;
  const pid_t pid_ = ::getpid();
  // Written only in a child, where no other thread knows this object.
  bool inherited_ = false;
  std::thread thread_;
  std::thread table_grower_;
};

}  // namespace ipcrc
