// Copies between a device and its backups, in order, and beside the calling thread where the device
// has streams. Not thread-safe.
#pragma once

#include <cstring>
#include <deque>

#include "driver/driver.h"

namespace ipcrc {

class Copier {
 public:
  // `stream` is idle, and is ours alone. On the host it is null, as `streams` is.
  Copier(Streams* streams, StreamHandle stream) : streams_(streams), stream_(stream) {}
  Copier(const Copier&) = delete;
  Copier& operator=(const Copier&) = delete;

  // After a failure, the memory may be released only once no copy is using it.
  ~Copier() {
    try {
      if (busy_) finish();
    } catch (const std::exception&) {
      // The device is broken, and copies no more.
    }
    for (const Streams::Event point : points_) {
      if (point != nullptr) streams_->discard_event(point);
    }
  }

  void copy(Address to, Range from) {
    if (streams_ == nullptr) {
      std::memcpy(pointer_at(to), pointer_at(from.start), from.size);
      return;
    }
    busy_ = true;
    streams_->copy(stream_, to, from);
  }

  // Adds a point behind the copies so far.
  void add_point() {
    if (streams_ != nullptr) points_.push_back(busy_ ? streams_->record_event(stream_) : nullptr);
  }
  // Waits for the oldest point, and removes it.
  void await_point() {
    if (streams_ == nullptr) return;
    if (const Streams::Event point = points_.front()) {
      streams_->await_event(point);
      streams_->discard_event(point);
    }
    points_.pop_front();
  }
  // Removes the oldest point and returns true, if the copies before it are done.
  bool pass_point() {
    if (streams_ == nullptr) return true;
    if (points_.front() != nullptr && !streams_->finish_event(points_.front())) return false;
    points_.pop_front();
    return true;
  }

  void finish() {
    if (!busy_) return;
    add_point();
    while (!points_.empty()) await_point();
    busy_ = false;
  }

 private:
  Streams* const streams_;
  const StreamHandle stream_;
  // One that comes before the first copy is null.
  std::deque<Streams::Event> points_;
  bool busy_ = false;
};

}  // namespace ipcrc
