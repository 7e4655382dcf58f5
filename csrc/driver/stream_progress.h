// How far the streams of a process have got, learnt with no wait. Thread-safe.
//
// Time is divided into epochs. A stream has passed one when it has run all that was queued on it by
// that epoch's end. A program may free a block that any stream still reads, so the memory is idle
// only once every stream has passed the epoch of the free. Two things show that:
//
// - The program has waited for the device. That covers every stream, whoever made it.
// - Each followed stream has been seen idle, or has passed an event. That counts only until the
//   program is seen to have streams, contexts or captures of its own: such a stream may be
//   destroyed at any time, and a query breaks a capture that begins at that moment.
//
// One event on the whole context would cover every stream too, but it breaks every capture.
#pragma once

#include <functional>
#include <map>

#include "driver/captures.h"

namespace ipcrc {

using Epoch = uint64_t;
// No stream ever passes it.
inline constexpr Epoch kLastEpoch = UINT64_MAX;

class StreamProgress {
 public:
  explicit StreamProgress(CaptureRecord& captures) : captures_(captures) {}

  // Sequentially consistent, like the increment in end_epoch(): what a thread has queued before it
  // reads an epoch is queued before that epoch ends.
  Epoch now() const { return now_.load(); }
  // Returns the one that has ended.
  Epoch end_epoch() { return now_.fetch_add(1); }

  // `stream` has just been made by this thread, and is never destroyed. The default stream needs no
  // such call. Nothing is polled before the first, since the caller may not be hearing of streams
  // at all.
  void follow(Stream stream);
  // The program uses `stream`. Unless that is followed, polling ends for good on its device.
  void note_use(Stream stream);
  // The calling thread uses the device. In a context of the program's, polling ends there too.
  void note_thread(Driver& device);
  // The program has waited for the device, beginning after the end of `epoch`.
  void note_synchronized(Driver& device, Epoch epoch);

  // The last epoch that every stream has passed which can reach the memory of `user`'s device.
  // `user` itself does not count: what it does next is queued behind what it has done.
  Epoch passed_for(Stream user);

  // Neither of these waits, or adds any order between streams.

  // Asks one stream.
  void poll(Stream stream);
  // Asks all that count for `user`. Returns false if some can't be asked.
  bool poll_for(Stream user);

 private:
  struct Followed {
    Epoch passed = 0;
    // Recorded after the end of `awaited`.
    Streams::Event event = nullptr;
    Epoch awaited = 0;
  };

  struct Device {
    Epoch synchronized = 0;
    bool has_others = false;
    std::map<StreamHandle, Followed> streams = {{nullptr, {}}};
  };

  // Needs the lock.
  bool may_poll(Driver& driver);
  bool poll_if(Driver& driver, const std::function<bool(Stream)>& wanted);

  CaptureRecord& captures_;
  std::atomic<Epoch> now_ = 1;
  Mutex<LockRank::kStreamProgress> mutex_;
  bool follows_ = false;
  std::map<Driver*, Device> devices_;
};

}  // namespace ipcrc
