// What the heaps do, in order, for PyTorch's memory history and trace trackers.
//
// Events are written down under a stream's lock, and handed over once it is released. With no
// tracer attached, the cost is one load.
#pragma once

#include <atomic>
#include <deque>
#include <memory>

#include "driver/driver.h"
#include "heap/pool_id.h"
#include "os/mutex.h"

namespace ipcrc {

// A call stack. Only the tracer knows what is in it.
using Stack = std::shared_ptr<void>;

struct TraceEvent {
  enum class Action : uint8_t {
    kAllocate,
    kFreeRequested,
    kFreeCompleted,
    // An extent that is a segment of its own, and stays one.
    kSegmentAllocate,
    kSegmentFree,
    // An extent that merges with its neighbours, and may move.
    kMap,
    kUnmap,
  };

  bool is_of_segment() const {
    return action == Action::kSegmentAllocate || action == Action::kSegmentFree;
  }

  Action action;
  Range range;
  Stream stream;
  PoolId pool;
  Stack stack;
  // From Tracer::capture_moment(). The journal sets it.
  std::shared_ptr<void> moment = nullptr;
};

class Tracer {
 public:
  enum class Occasion { kAllocate, kFree };

  virtual ~Tracer() = default;
  // Runs on the program's own threads. May return null.
  virtual Stack capture_stack(Occasion occasion) = 0;
  // What else it wants to know of the thread that causes an event, such as the time. Runs on that
  // thread, under a stream's lock.
  virtual std::shared_ptr<void> capture_moment() { return nullptr; }
  // Runs on any thread, one at a time, and must not take the GIL.
  virtual void trace(const TraceEvent& event) = 0;
};

class Journal {
 public:
  // Null detaches. A tracer must outlive the journal. Release: pairs with tracer().
  void attach(Tracer* tracer) { tracer_.store(tracer, std::memory_order_release); }
  bool enabled() const { return tracer() != nullptr; }
  // While nothing else is attached, `tracer` hears of fixed segments alone, which costs a block
  // nothing. It is for a trace tracker, so it stays. Release: pairs with record().
  void attach_for_segments(Tracer& tracer) {
    segment_tracer_.store(&tracer, std::memory_order_release);
  }

  // A trace tracker may register the extents that it hears of, so from now on none moves. Relaxed:
  // the tracker hears of nothing before attach().
  void note_tracker() { tracks_extents_.store(true, std::memory_order_relaxed); }
  bool tracks_extents() const { return tracks_extents_.load(std::memory_order_relaxed); }
  // Whether a tracker of either kind may have registered the fixed segments.
  bool has_tracker() const {
    return tracks_extents() || segment_tracer_.load(std::memory_order_relaxed) != nullptr;
  }

  Stack capture_stack(Tracer::Occasion occasion) const {
    Tracer* attached = tracer();
    return attached ? attached->capture_stack(occasion) : nullptr;
  }

  void record(TraceEvent event);
  // On return, all that this thread has recorded has been traced. Hold no stream's lock.
  void flush() noexcept {
    if (untraced_.load(std::memory_order_acquire) != 0) hand_over();
  }

 private:
  Tracer* tracer() const { return tracer_.load(std::memory_order_acquire); }
  void hand_over() noexcept;

  std::atomic<Tracer*> tracer_ = nullptr;
  std::atomic<Tracer*> segment_tracer_ = nullptr;
  std::atomic<bool> tracks_extents_ = false;
  // Events that are queued or being traced. The release in hand_over() pairs with flush().
  std::atomic<size_t> untraced_ = 0;
  // Recursive, since a tracker may allocate.
  RecursiveMutex<LockRank::kTracing> handing_over_;
  LeafMutex mutex_;
  std::deque<std::pair<Tracer*, TraceEvent>> events_;
};

}  // namespace ipcrc
