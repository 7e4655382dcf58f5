// Remembers a thread, so that another can tell whether it has ended.
#pragma once

#include <memory>
#include <thread>

namespace ipcrc {

class ThreadRef {
 public:
  // Refers to the calling thread.
  ThreadRef() {
    thread_local const auto life = std::make_shared<char>();
    life_ = life;
  }

  bool is_caller() const { return id_ == std::this_thread::get_id() && !has_ended(); }
  bool has_ended() const { return life_.expired(); }
  // Whether the thread can't be in the middle of a call of the program's.
  bool is_caller_or_ended() const { return is_caller() || has_ended(); }

 private:
  std::thread::id id_ = std::this_thread::get_id();
  std::weak_ptr<char> life_;
};

}  // namespace ipcrc
