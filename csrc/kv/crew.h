// The threads of one call: its caller, and helpers that last only as long as the work.
#pragma once

#include <atomic>
#include <cstddef>
#include <functional>

namespace ipcrc::kv {

class Crew {
 public:
  // Calls `work` with each number below `count`. It uses up to `threads`, if so many cores are
  // idle, and more if the work turns out to wait for the disk. The first error stops the rest, and
  // no work goes on once this has returned or thrown.
  void for_each(size_t count, size_t threads, const std::function<void(size_t)>& work);

  // Whether any of the threads has had to wait for the disk. The work may ask between its steps.
  bool is_cold();

 private:
  // Relaxed: it only chooses between two ways of reading.
  std::atomic<bool> is_cold_ = false;
};

}  // namespace ipcrc::kv
