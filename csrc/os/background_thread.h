// Starts a thread that takes none of the program's signals, and says how many could run at once.
#pragma once

#include <pthread.h>
#include <sched.h>
#include <signal.h>

#include <thread>

namespace ipcrc {

inline size_t usable_cores() {
  cpu_set_t cores;
  return ::sched_getaffinity(0, sizeof(cores), &cores) == 0 ? CPU_COUNT(&cores) : 1;
}

template <class Body>
std::thread start_background_thread(const char* name, Body body) {
  // A thread inherits its mask, so it is set here, before any signal could reach the new one.
  struct BlockedSignals {
    BlockedSignals() {
      sigset_t all;
      sigfillset(&all);
      pthread_sigmask(SIG_BLOCK, &all, &before);
    }
    ~BlockedSignals() { pthread_sigmask(SIG_SETMASK, &before, nullptr); }
    sigset_t before;
  } blocked;
  return std::thread([name, body] {
    pthread_setname_np(pthread_self(), name);
    body();
  });
}

}  // namespace ipcrc
