// The files that all of a process's tables have open, within its limits, and what a fork does to
// them.
//
// A forked child closes them, and leaks every object here that it has inherited, since threads that
// it lacks may have been using those.
#pragma once

#include <atomic>
#include <list>
#include <memory>
#include <string>

#include "kv/environment.h"
#include "os/descriptor.h"

namespace ipcrc::kv {

// Rises in a forked child.
size_t fork_count();

class OpenFiles {
 public:
  static OpenFiles& of_this_process();

  // It stays open until close(), or until it is idle and its place is needed. `length` is the
  // file's. The map has room beyond that, which doubles with each of the `overflows`.
  std::shared_ptr<Environment> open_shard(const std::string& path, size_t length, int overflows,
                                          Access access);
  // The file closes when its last user lets go.
  void close(const std::shared_ptr<Environment>& environment) noexcept;
  // No child is forked with a copy of this that it would not close.
  Descriptor open_file(const std::string& path, Access access);

  // These count the descriptors that are kept only to save an open. False if there are `most`.
  bool try_add_idle(size_t most) noexcept;
  void drop_idle() noexcept { idle_.fetch_sub(1, std::memory_order_relaxed); }

 private:
  struct Entry {
    size_t map_size;
    // Null while it is being opened.
    std::shared_ptr<Environment> environment = nullptr;
  };

  template <class Open>
  auto making_room(Open open);
  template <class Enough>
  void close_oldest_until(Enough enough);
  std::shared_ptr<Environment> open_once(const std::string& path, size_t map_size, Access access);
  bool has_room_for(size_t map_size) const;

  // Held across a fork.
  LeafMutex mutex_;
  // Oldest first.
  std::list<Entry> shards_;
  // Threads that are inside LMDB's open, where a descriptor may yet lack its close-on-exec flag. It
  // rises under the mutex. Release when it falls, and acquire before a fork, which waits for 0.
  std::atomic<size_t> opening_ = 0;
  // Relaxed: it guards no data.
  std::atomic<size_t> idle_ = 0;
};

}  // namespace ipcrc::kv
