#include "driver/captures.h"

#include <algorithm>
#include <stdexcept>

namespace ipcrc {

Captures::Pause::~Pause() {
  if (captures_ == nullptr) return;
  std::lock_guard lock(captures_->mutex_);
  if (--captures_->pauses_ == 0) captures_->resumed_.notify_all();
}

template <class Ended>
void Captures::forget_if(Ended ended) {
  for (auto capture = announced_.begin(); capture != announced_.end();) {
    if (ended(*capture)) {
      capture = announced_.erase(capture);
      count_.fetch_sub(1, std::memory_order_relaxed);
      changes_.fetch_add(1, std::memory_order_relaxed);
    } else {
      ++capture;
    }
  }
}

void Captures::announce(PoolId pool, StreamHandle origin, bool origin_lasts) {
  std::unique_lock lock(mutex_);
  // No new pause begins while this waits, or threads that free all the time could starve it.
  ++announcing_;
  resumed_.wait(lock, [this] { return pauses_ == 0; });
  --announcing_;
  // The stream is not capturing, so its earlier captures have failed. Left in the record, one of
  // them would be taken for the new capture.
  forget_if([origin](const Capture& capture) { return capture.origin == origin; });
  announced_.push_back({pool, origin, origin_lasts});
  count_.fetch_add(1, std::memory_order_relaxed);
  changes_.fetch_add(1, std::memory_order_relaxed);
}

void Captures::catch_up() {
  std::lock_guard lock(mutex_);
  catch_up_locked();
}

void Captures::catch_up_locked() {
  forget_if([this](Capture& capture) { return is_over(capture); });
}

bool Captures::is_over(Capture& capture) {
  Streams& streams = *driver_.streams();
  const bool is_current = capture.origin == streams.current().handle;
  const auto never_began = [&] {
    return capture.thread.has_ended() || Clock::now() - capture.announced > kLongestStart;
  };
  // A stream that may have been destroyed can't be asked. Go by the capture's graph instead, which
  // is destroyed if the capture fails.
  if (!capture.origin_lasts && !is_current) {
    return capture.id != Streams::kNoCapture ? !is_alive_locked(capture.id) : never_began();
  }
  if (!streams.is_capturing(capture.origin)) {
    return capture.began || capture.thread.is_caller() || never_began();
  }
  capture.began = true;
  if (!is_current && !capture.thread.is_caller()) return false;

  const Streams::CaptureId now = streams.capture_of(capture.origin);
  if (now == Streams::kBrokenCapture) return false;
  if (capture.id != Streams::kNoCapture) return now != capture.id;
  capture.id = now;
  if (!capture.origin_lasts) follow_graph_locked(capture.origin, now, false);
  return false;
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

void Captures::follow_graph(StreamHandle stream, Streams::CaptureId id, bool foreign) {
  std::lock_guard lock(mutex_);
  follow_graph_locked(stream, id, foreign);
}

void Captures::follow_graph_locked(StreamHandle stream, Streams::CaptureId id, bool foreign) {
  if (foreign) seen_foreign_.store(true, std::memory_order_relaxed);
  if (const auto known = graphs_.find(id); known != graphs_.end()) {
    known->second.foreign |= foreign;
    return;
  }
  std::erase_if(graphs_, [](const auto& entry) { return entry.second.token.expired(); });
  const auto token = std::make_shared<char>();
  graphs_.emplace(id, Graph{token, foreign});
  try {
    driver_.streams()->keep_in_graph(stream, token);
  } catch (const std::runtime_error&) {
    refused_tokens_.push_back(token);
  }
}

bool Captures::is_alive(Streams::CaptureId id) const {
  std::lock_guard lock(mutex_);
  return is_alive_locked(id);
}

bool Captures::is_alive_locked(Streams::CaptureId id) const {
  const auto graph = graphs_.find(id);
  return graph != graphs_.end() && !graph->second.token.expired();
}

int Captures::foreign_graphs() const {
  std::lock_guard lock(mutex_);
  return static_cast<int>(std::ranges::count_if(graphs_, [](const auto& entry) {
    return entry.second.foreign && !entry.second.token.expired();
  }));
}

}  // namespace ipcrc
