#include "driver/captures.h"

#include <algorithm>

#include "driver/driver.h"

namespace ipcrc {

Captures::Pause::~Pause() {
  if (captures_ == nullptr) return;
  std::lock_guard lock(captures_->mutex_);
  if (--captures_->pauses_ == 0) captures_->resumed_.notify_all();
}

void Captures::announce(PoolId pool, StreamHandle origin, bool origin_lasts) {
  std::unique_lock lock(mutex_);
  // No new pause begins while this waits, or threads that free all the time could starve it.
  ++announcing_;
  resumed_.wait(lock, [this] { return pauses_ == 0; });
  --announcing_;
  catch_up_locked();
  announced_.push_back({pool, origin, origin_lasts});
  count_.fetch_add(1, std::memory_order_relaxed);
}

void Captures::catch_up() {
  std::lock_guard lock(mutex_);
  catch_up_locked();
}

void Captures::catch_up_locked() {
  for (auto capture = announced_.begin(); capture != announced_.end();) {
    if (is_over(*capture)) {
      capture = announced_.erase(capture);
      count_.fetch_sub(1, std::memory_order_relaxed);
    } else {
      ++capture;
    }
  }
}

bool Captures::is_over(Capture& capture) const {
  if (!capture.origin_lasts && !capture.thread.is_caller()) {
    return capture.thread.is_caller_or_ended();
  }
  const Streams::CaptureId now = driver_.streams()->capture_of(capture.origin);
  if (now == Streams::kBrokenCapture || capture.id == Streams::kNoCapture) {
    capture.id = now;
    if (now != Streams::kNoCapture) return false;
    return capture.thread.is_caller_or_ended() || Clock::now() - capture.announced > kLongestStart;
  }
  return now != capture.id;
}

Captures::Pause Captures::try_pause() {
  std::lock_guard lock(mutex_);
  catch_up_locked();
  if (!announced_.empty() || announcing_ > 0) return {};
  ++pauses_;
  return Pause(*this);
}

bool Captures::under_way() const {
  std::lock_guard lock(mutex_);
  return !announced_.empty();
}

bool Captures::under_way(PoolId pool) const {
  std::lock_guard lock(mutex_);
  return std::ranges::find(announced_, pool, &Capture::pool) != announced_.end();
}

std::optional<PoolId> Captures::pool_of(Streams::CaptureId id) {
  std::lock_guard lock(mutex_);
  if (std::ranges::count(announced_, id, &Capture::id) == 0) catch_up_locked();
  const auto capture = std::ranges::find(announced_, id, &Capture::id);
  return capture != announced_.end() ? std::optional(capture->pool) : std::nullopt;
}

void Captures::add_foreign(StreamHandle stream, Streams::CaptureId id) {
  std::lock_guard lock(mutex_);
  if (id == last_foreign_) return;
  driver_.streams()->keep_in_graph(stream, foreign_token_);
  last_foreign_ = id;
}

}  // namespace ipcrc
