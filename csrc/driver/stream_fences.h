// A fence is a point in a stream's order. Whether the stream has passed it is a load from memory,
// with no driver call, and other processes can make that load too.
//
// A busy stream has a *timeline*: a counter that only rises. Recording a fence queues a store of
// the counter's next value, and the fence is passed once the counter shows that value.
//
// A CUDA stream takes 1,021 commands behind a running kernel, and then blocks its caller. Events
// don't count towards that, so later fences are events, which advance() polls. But a peer's stream
// must not depend on our polling: while a thread of ours loads a kernel, every driver call waits
// for our streams, and those may wait for the peer. So for a peer, an *overflow stream* of our
// own waits for the event and makes the store.
#pragma once

#include <deque>
#include <map>
#include <optional>

#include "driver/captures.h"
#include "driver/mapped_counters.h"
#include "os/mutex.h"

namespace ipcrc {

// The default fence is always passed.
struct StreamFence {
  uint32_t counter = 0;
  uint64_t value = 0;

  auto operator<=>(const StreamFence&) const = default;
};

class StreamFences {
 public:
  // How many stores may be queued on a stream of the program's. Each takes the room of a launch,
  // which the stock allocator does for a send and not for a free.
  static constexpr size_t kMostLocalStores = 64;
  static constexpr size_t kMostQueuedStores = 256;
  // On an overflow stream, so many are queued at once. After that one store serves a whole burst of
  // fences.
  static constexpr size_t kMostOverflowStores = 768;
  static constexpr Duration kBurstGap = std::chrono::microseconds(500);

  explicit StreamFences(CaptureRecord& captures) : captures_(captures), counters_("ipcrc-fences") {}

  CaptureRecord& captures() const { return captures_; }

  // A fence behind all that is queued on `stream`, or nothing during a capture that it would
  // disturb. A stream that may have been destroyed by now gets a fence behind the whole device.
  std::optional<StreamFence> record(Stream stream) { return record(stream, Reader::kThisProcess); }
  // The same, for a peer's stream to wait for.
  std::optional<StreamFence> record_for_peer(Stream stream) {
    return record(stream, Reader::kPeer);
  }

  // Acquire: pairs with the stream's store, or with the release in advance().
  bool passed(StreamFence fence) const {
    return counters_[fence.counter].load(std::memory_order_acquire) >= fence.value;
  }

  // Whether advance() has work to do. Relaxed: a hint for pollers.
  bool needs_advancing() const { return events_.load(std::memory_order_relaxed) != 0; }
  void advance();
  // Queues the store for every burst now. Call this before making a stream wait for a peer.
  void end_bursts();
  // Whether every fence recorded so far is passed.
  bool all_passed();

  const Descriptor& file() const { return counters_.file(); }

 private:
  enum class Reader { kThisProcess, kPeer };
  // Both stay below a stream's limit, and the first leaves room for end_bursts().
  static constexpr size_t kMostStoresAfterBursts = 896;
  static constexpr size_t kMostStoresOfAll = 1000;

  static constexpr uint64_t kEveryStream = UINT64_MAX;

  // What a timeline follows.
  struct Key {
    Streams* streams = nullptr;
    // An id, or kEveryStream.
    uint64_t stream = 0;
    bool overflows = false;

    auto operator<=>(const Key&) const = default;
  };

  struct Timeline {
    explicit Timeline(uint32_t index) : index(index) {}

    const uint32_t index;
    // Held while a value is picked and queued, so that a stream stores them in rising order.
    Mutex<LockRank::kTimeline> mutex;
    Key key;
    // Made at first need, if the key says so.
    StreamHandle overflow = nullptr;
    uint64_t issued = 0;
    Time issued_at;
    // The values of the stores that may not have landed, and of the events, from the oldest on.
    std::deque<uint64_t> stores;
    std::deque<std::pair<uint64_t, Streams::Event>> events;
  };

  std::optional<StreamFence> record(Stream stream, Reader reader);
  std::pair<Timeline&, std::unique_lock<Mutex<LockRank::kTimeline>>> lock_timeline(Key key);
  Timeline& timeline_for(Key key);

  // These need the timeline's lock.
  size_t queued_stores(Timeline& timeline);
  void queue_store(Timeline& timeline, StreamHandle stream, uint64_t value);
  StreamFence add_event(Timeline& timeline, Streams::Event event);
  void store_newest(Timeline& timeline, size_t most_stores);
  void poll_events(Timeline& timeline);

  CaptureRecord& captures_;
  MappedCounters counters_;
  Mutex<LockRank::kStreamFences> mutex_;
  std::deque<Timeline> timelines_;
  std::map<Key, Timeline*> by_key_;
  std::atomic<size_t> events_ = 0;
};

}  // namespace ipcrc
