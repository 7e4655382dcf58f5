// One call's locks on shards and on rows. docs/kv_tensor.md says which bytes stand for what.
//
// Each call has an open of the lock file to itself, so the kernel keeps threads apart as it does
// processes, and releases the locks of one that dies. Rows are locked before shards, and a thread
// that has a shard never waits for another. The program's signal handlers may run during a wait,
// and never while this call has a shard.
#pragma once

#include <memory>
#include <vector>

#include "kv/store.h"
#include "os/shared_event.h"

namespace ipcrc::kv {

class Locks {
 public:
  // Releases some shards when it is destroyed. False if it has none.
  class Held {
   public:
    Held() = default;
    Held(const ByteLocks& file, Range bytes) : file_(&file), bytes_(bytes) {}
    Held(const Held&) = delete;
    ~Held() {
      if (file_ != nullptr) file_->unlock(bytes_);
    }
    explicit operator bool() const { return file_ != nullptr; }

   private:
    const ByteLocks* file_ = nullptr;
    Range bytes_;
  };

  explicit Locks(Store& store) : store_(store), file_(store.take_lock_file()) {}
  ~Locks();

  // Keeps other writers off these rows until this is destroyed. It is done at most once.
  // If the first fails, this call is in the queue, and the second waits for its turn.
  bool try_lock_rows(Range rows);
  void lock_rows(Range rows);
  // The kernel has no queue: a wait for many rows lasts as long as others keep any of them locked.
  // So a process's calls form their own. This comes before those two, for each call in the queue
  // that goes first.
  void queue_behind(const Locks& earlier) { ahead_.push_back(earlier.dequeued_); }

  // The call's helpers may use this at the same time, each for another shard.
  Held try_lock_shard(size_t shard, Access access) const;
  Held lock_shard(size_t shard, Access access) const;
  // Locks all shards for reading at the price of one, unless another call is writing to the table.
  Held try_lock_all_shards() const;

 private:
  Store& store_;
  std::unique_ptr<ByteLocks> file_;
  Range row_bytes_;
  // It changes once this call has its rows, or has given up.
  std::shared_ptr<SharedEvent> dequeued_;
  std::vector<std::shared_ptr<SharedEvent>> ahead_;
};

}  // namespace ipcrc::kv
