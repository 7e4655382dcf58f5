#include "kv/locks.h"

#include "os/interrupt.h"

namespace ipcrc::kv {
namespace {

using Mode = ByteLocks::Mode;

constexpr size_t kFirstRowByte = 8192;

// The kernel lets new readers overtake a waiting writer, for ever if they are many. So they pass a
// turnstile, which a writer shuts before it waits.
Range turnstile_of(size_t shard) {
  return {2 * shard, 1};
}

Range turnstile_and_lock_of(size_t shard) {
  return {2 * shard, 2};
}

Range bytes_of_rows(Range rows) {
  return {kFirstRowByte + rows.start, rows.size};
}

}  // namespace

Locks::~Locks() {
  file_->unlock(row_bytes_);
  if (dequeued_) dequeued_->notify_all();
  store_.put_back(std::move(file_));
}

bool Locks::try_lock_rows(Range rows) {
  row_bytes_ = bytes_of_rows(rows);
  if (ahead_.empty() && file_->try_lock(row_bytes_, Mode::kExclusive)) return true;
  dequeued_ = std::make_shared<SharedEvent>();
  return false;
}

void Locks::lock_rows(Range rows) {
  for (const auto& earlier : ahead_) {
    while (earlier->changes() == 0) {
      check_for_interrupt();
      earlier->wait(0, kInterruptStep);
    }
  }
  row_bytes_ = bytes_of_rows(rows);
  do {
    check_for_interrupt();
  } while (!file_->lock_unless_interrupted(row_bytes_, Mode::kExclusive));
  dequeued_->notify_all();
}

Locks::Held Locks::try_lock_shard(size_t shard, Access access) const {
  const Range both = turnstile_and_lock_of(shard);
  if (!file_->try_lock(both, access == Access::kRead ? Mode::kShared : Mode::kExclusive)) return {};
  if (access == Access::kRead) file_->unlock(turnstile_of(shard));
  return {*file_, both};
}

Locks::Held Locks::lock_shard(size_t shard, Access access) const {
  const Range turnstile = turnstile_of(shard), both = turnstile_and_lock_of(shard);
  const Mode mode = access == Access::kRead ? Mode::kShared : Mode::kExclusive;
  for (;; file_->unlock(both)) {
    check_for_interrupt();
    try {
      if (file_->lock_unless_interrupted(turnstile, mode) &&
          file_->lock_unless_interrupted(both, mode)) {
        break;
      }
    } catch (...) {
      file_->unlock(both);
      throw;
    }
  }
  if (access == Access::kRead) file_->unlock(turnstile);
  return {*file_, both};
}

Locks::Held Locks::try_lock_all_shards() const {
  // This holds the turnstiles too. A writer is not starved by that, since it locks its rows first,
  // and from then on no reader comes this way.
  const Layout& layout = store_.folder().layout;
  const Range all{0, 2 * layout.shards};
  if (file_->find_other(bytes_of_rows({0, layout.rows})) || !file_->try_lock(all)) return {};
  return {*file_, all};
}

}  // namespace ipcrc::kv
