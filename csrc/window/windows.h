// A process's windows by number, and the thread that watches their ranks and releases them.
// Thread-safe.
#pragma once

#include "os/mutex.h"
#include "os/timer_thread.h"
#include "window/window.h"

namespace ipcrc {

class Windows {
 public:
  explicit Windows(Node& node);

  // The window is the caller's to set up, until it is activated or closed.
  int64_t add(const Window::Spec& spec);
  // From now on its ranks are watched.
  void activate(int64_t number);
  // Throws if it is closed.
  std::shared_ptr<Window> find(int64_t number);
  // It lasts as long as streams, graphs and mapped tensors use it.
  void close(int64_t number);
  bool in_graphs(int64_t number);

  void release_done();
  // For the end of the process, when no thread of ours may call a driver.
  void stop();

 private:
  struct Entry {
    std::shared_ptr<Window> window;
    bool active = false;
    bool closed = false;
  };

  // Returns when to call it again.
  Time watch();

  Node& node_;
  ChannelTable channel_table_;
  Mutex<LockRank::kWindows> mutex_;
  std::map<int64_t, Entry> windows_;
  int64_t last_number_ = 0;
  // Only the watcher's thread uses it.
  bool fault_reported_ = false;
  // Last, so that its thread ends first.
  TimerThread watcher_;
};

}  // namespace ipcrc
