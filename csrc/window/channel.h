// The signals from one rank of a window to another, in the receiving process's channel table.
//
// A graph replays constants, so the counting is done where the signals run. No count has two
// writers, since a GPU's atomics on host memory are not atomic for another GPU. A stream can wait
// only for a constant, and a kernel that spins would keep the GPU from the process that it waits
// for. So the stream sleeps on `wakeup`, which is only a hint, and a kernel then makes sure.
//
//   signal:  ++sent, barrier, wakeup = 1
//   wait:    waiting = 1, wait for wakeup >= 1, and then
//            turn = taken++, spin until sent > turn or broken, abandoned = sent <= turn,
//            waiting = 0, wakeup = 0, barrier, wakeup = 1 if sent > turn + 1 or broken
#pragma once

#include "driver/mapped_counters.h"

namespace ipcrc {

struct Channel {
  enum Break : uint64_t { kWhole, kPeerGone, kTimedOut };

  // These are for windows on the host, and don't use `wakeup`. Every access is sequentially
  // consistent.
  void signal();
  // Takes one signal, or returns false once `limit` has passed.
  bool take(Duration limit);

  bool has_signal() const { return sent.load() > taken.load(); }
  // Lets every wait on a stream go, now and from now on.
  void break_off(Break why) {
    broken.store(why);
    wakeup.store(1);
  }

  // Written by the sender.
  alignas(64) Word sent;
  // By the receiver's streams.
  alignas(64) Word taken;
  Word waiting;
  Word abandoned;
  // By both.
  alignas(64) Word wakeup;
  // By the two hosts.
  alignas(64) Word broken;
  // The window's even key while the sender may join, one more while it has, and otherwise 0.
  Word key;
};

// What a window queues on a device, besides what Streams can. Channels are named by the address
// that the device knows them by.
class Kernels {
 public:
  virtual ~Kernels() = default;

  virtual void copy(StreamHandle stream, Address to, Range from) = 0;
  virtual void signal(StreamHandle stream, Address channel) = 0;
  // The part of a wait that follows the sleep on `wakeup`.
  virtual void take(StreamHandle stream, Address channel) = 0;
};

}  // namespace ipcrc
