// The record of a process's graph captures. The runtime has the only one. Thread-safe.
//
// PyTorch announces a capture just before it begins. From then on the record asks the stream
// whether it is still capturing: the program may route its allocations elsewhere meanwhile, and a
// capture that fails ends unannounced. A capture that is begun through CUDA itself is *foreign*. It
// is known only by asking a stream.
#pragma once

#include <atomic>
#include <map>
#include <optional>
#include <utility>
#include <vector>

#include "driver/devices.h"
#include "os/mutex.h"
#include "os/thread_ref.h"

namespace ipcrc {

// Names the private pool of a graph or a MemPool. It has the form of PyTorch's MempoolId_t.
using PoolId = std::pair<unsigned long long, unsigned long long>;

// One device's part of the record.
class Captures {
 public:
  // A capture follows its announcement within microseconds. If no stream has shown it after this
  // long, it has failed.
  static constexpr Duration kLongestStart = std::chrono::milliseconds(500);

  // While one that is true exists, no announced capture is under way, and none can begin. So its
  // holder may query or queue on any stream, and wait for the device.
  class Pause {
   public:
    Pause() = default;
    Pause(Pause&& other) noexcept : captures_(std::exchange(other.captures_, nullptr)) {}
    ~Pause();
    explicit operator bool() const { return captures_ != nullptr; }

   private:
    friend class Captures;
    explicit Pause(Captures& captures) : captures_(&captures) {}

    Captures* captures_ = nullptr;
  };

  // `count` is of the announced captures on all devices.
  Captures(Driver& driver, std::atomic<size_t>& count) : driver_(driver), count_(count) {}

  // The calling thread is about to capture `origin` into `pool`. Waits for the pauses to end.
  // `origin_lasts` is false for a stream that the program may destroy.
  void announce(PoolId pool, StreamHandle origin, bool origin_lasts);
  // Asks the streams, and forgets the captures that have ended or failed.
  void catch_up();
  // Never waits.
  Pause try_pause();

  // These ask no stream.
  bool under_way() const;
  bool under_way(PoolId pool) const;

  // How often one has been announced or has ended. Relaxed, like CaptureRecord::any_under_way().
  uint32_t changes() const { return changes_.load(std::memory_order_relaxed); }

  // The pool of the announced capture that has this id.
  std::optional<PoolId> pool_of(Streams::CaptureId id);

  // Follows the life of the graph that `stream` is being captured into, under the capture's id.
  void follow_graph(StreamHandle stream, Streams::CaptureId id, bool foreign = false);
  // Whether such a graph, a copy of it or a replay of it still exists.
  bool is_alive(Streams::CaptureId id) const;
  int foreign_graphs() const;
  // Relaxed: it orders nothing.
  bool has_seen_foreign() const { return seen_foreign_.load(std::memory_order_relaxed); }

  // PyTorch's graph_capture_record_stream_reuse. Relaxed: it is set before a capture begins.
  bool reuses_recorded_blocks() const { return reuses_recorded_.load(std::memory_order_relaxed); }
  void set_reuses_recorded_blocks(bool reuses) {
    reuses_recorded_.store(reuses, std::memory_order_relaxed);
  }

 private:
  struct Capture {
    PoolId pool;
    StreamHandle origin;
    bool origin_lasts;
    ThreadRef thread = {};
    Time announced = Clock::now();
    // Whether the stream has been seen capturing.
    bool began = false;
    // kNoCapture until a thread that takes part in the capture has asked.
    Streams::CaptureId id = Streams::kNoCapture;
  };

  struct Graph {
    // The graph has the only copy.
    std::weak_ptr<void> token;
    bool foreign;
  };

  // These need the lock.
  void catch_up_locked();
  template <class Ended>
  void forget_if(Ended ended);
  bool is_over(Capture& capture);
  void follow_graph_locked(StreamHandle stream, Streams::CaptureId id, bool foreign);
  bool is_alive_locked(Streams::CaptureId id) const;

  Driver& driver_;
  std::atomic<size_t>& count_;
  std::atomic<uint32_t> changes_ = 0;
  std::atomic<bool> seen_foreign_ = false;
  std::atomic<bool> reuses_recorded_ = false;

  mutable Mutex<LockRank::kCaptures> mutex_;
  Condition resumed_;
  std::vector<Capture> announced_;
  size_t pauses_ = 0;
  size_t announcing_ = 0;
  std::map<Streams::CaptureId, Graph> graphs_;
  // Tokens that could not be tied to their graphs. Keeping them makes those graphs count as alive
  // for good, which is the safe guess.
  std::vector<std::shared_ptr<void>> refused_tokens_;
};

class CaptureRecord {
 public:
  Captures& of(Driver& driver) {
    return devices_.find_or(driver.index(),
                            [&] { return std::make_unique<Captures>(driver, count_); });
  }

  // Whether any device has an announced capture. Relaxed: a thread that takes part in a capture has
  // been told of it through some lock.
  bool any_under_way() const { return count_.load(std::memory_order_relaxed) != 0; }

 private:
  std::atomic<size_t> count_ = 0;
  PerDevice<Captures, LockRank::kLeaf> devices_;
};

}  // namespace ipcrc
