#include "driver/stream_progress.h"

#include <algorithm>

namespace ipcrc {
namespace {

std::vector<Driver*> with_peers(Driver& driver) {
  std::vector<Driver*> all = driver.peers();
  all.push_back(&driver);
  return all;
}

}  // namespace

void StreamProgress::follow(Stream stream) {
  note_thread(*stream.driver);
  std::lock_guard lock(mutex_);
  follows_ = true;
  devices_[stream.driver].streams[stream.handle].passed = end_epoch();
}

void StreamProgress::note_use(Stream stream) {
  std::lock_guard lock(mutex_);
  Device& device = devices_[stream.driver];
  device.has_others |= !device.streams.contains(stream.handle);
}

void StreamProgress::note_thread(Driver& driver) {
  if (!driver.streams()->in_other_context()) return;
  std::lock_guard lock(mutex_);
  devices_[&driver].has_others = true;
}

void StreamProgress::note_synchronized(Driver& driver, Epoch epoch) {
  std::lock_guard lock(mutex_);
  Epoch& synchronized = devices_[&driver].synchronized;
  synchronized = std::max(synchronized, epoch);
}

bool StreamProgress::may_poll(Driver& driver) {
  return follows_ && !devices_[&driver].has_others && !captures_.of(driver).has_seen_foreign();
}

Epoch StreamProgress::passed_for(Stream user) {
  const std::vector<Driver*> drivers = with_peers(*user.driver);
  std::lock_guard lock(mutex_);
  Epoch by_all = now() - 1;
  for (Driver* driver : drivers) {
    const Device& device = devices_[driver];
    Epoch polled = may_poll(*driver) ? by_all : 0;
    for (const auto& [handle, stream] : device.streams) {
      if (Stream{driver, handle} != user) polled = std::min(polled, stream.passed);
    }
    by_all = std::min(by_all, std::max(polled, device.synchronized));
  }
  return by_all;
}

void StreamProgress::poll(Stream stream) {
  poll_if(*stream.driver, [stream](Stream one) { return one == stream; });
}

bool StreamProgress::poll_for(Stream user) {
  bool all = true;
  for (Driver* driver : with_peers(*user.driver)) {
    all &= poll_if(*driver, [user](Stream one) { return one != user; });
  }
  return all;
}

bool StreamProgress::poll_if(Driver& driver, const std::function<bool(Stream)>& wanted) {
  std::lock_guard lock(mutex_);
  if (!may_poll(driver)) return false;
  const Captures::Pause pause = captures_.of(driver).try_pause();
  if (!pause) return false;
  const Epoch ended = end_epoch();
  Streams& streams = *driver.streams();
  Device& device = devices_[&driver];
  for (auto& [handle, stream] : device.streams) {
    if (!wanted({&driver, handle})) continue;
    const Streams::State state = streams.state(handle);
    // During a pause that can only be a foreign capture.
    if (state == Streams::State::kCapturing) {
      device.has_others = true;
      return false;
    }
    if (stream.event != nullptr && streams.finish_event(stream.event)) {
      stream.event = nullptr;
      stream.passed = std::max(stream.passed, stream.awaited);
    }
    if (state == Streams::State::kIdle) {
      stream.passed = std::max(stream.passed, ended);
    } else if (stream.event == nullptr && handle != nullptr) {
      // On the default stream an event would make CUDA's blocking streams wait for each other.
      stream.event = streams.record_event(handle);
      stream.awaited = ended;
    }
  }
  return true;
}

}  // namespace ipcrc
