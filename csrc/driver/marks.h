// Marks say how far a stream has got, by a load from memory and with no driver call.
//
// A busy stream has a counter that only rises. A mark queues a store of the counter's next value,
// and has arrived once the counter shows it. Other processes map the counters too.
//
// A CUDA stream takes 1,021 commands behind a running kernel, and then blocks its caller. Events
// don't count towards that, so later marks are events, which advance() polls. But a peer's stream
// must not depend on our polling: while a thread of ours loads a kernel, every driver call waits
// for our streams, and those may wait for the peer. So for a peer, an *overflow stream* of our
// own waits for the event and makes the store.
#pragma once

#include <deque>
#include <map>
#include <optional>

#include "driver/words.h"

namespace ipcrc {

// The default mark has always arrived.
struct Mark {
  uint32_t counter = 0;
  uint64_t value = 0;

  auto operator<=>(const Mark&) const = default;
};

class Marks {
 public:
  // How many stores may be queued on a stream of the program's. Each takes the room of a launch,
  // which the stock allocator does for a send and not for a free.
  static constexpr size_t kMostLocalStores = 64;
  static constexpr size_t kMostQueuedStores = 256;
  // On an overflow stream, so many are queued at once. After that one store serves a whole burst of
  // marks.
  static constexpr size_t kMostOverflowStores = 768;
  static constexpr Duration kBurstGap = std::chrono::microseconds(500);

  Marks() : words_("ipcrc-marks") {}

  // A mark behind all that is queued on `stream`, or nothing during a capture that it would
  // disturb. A stream that may have been destroyed by now gets a mark behind the whole device.
  std::optional<Mark> mark(Stream stream) { return mark(stream, Reader::kThisProcess); }
  // The same, for a peer's stream to wait for.
  std::optional<Mark> mark_for_peer(Stream stream) { return mark(stream, Reader::kPeer); }

  // Acquire: pairs with the stream's store, or with the release in advance().
  bool arrived(Mark mark) const {
    return words_[mark.counter].load(std::memory_order_acquire) >= mark.value;
  }

  // Whether advance() has work to do. Relaxed: a hint for pollers.
  bool needs_advancing() const { return events_.load(std::memory_order_relaxed) != 0; }
  void advance();
  // Queues the store for every burst now. Call this before making a stream wait for a peer.
  void end_bursts();
  // Whether every mark made so far has arrived.
  bool all_arrived();

  const Descriptor& file() const { return words_.file(); }

 private:
  enum class Reader { kThisProcess, kPeer };
  // Both stay below a stream's limit, and the first leaves room for end_bursts().
  static constexpr size_t kMostStoresAfterBursts = 896;
  static constexpr size_t kMostStoresOfAll = 1000;

  static constexpr uint64_t kEveryStream = UINT64_MAX;

  // What a counter follows.
  struct Key {
    Streams* streams = nullptr;
    // An id, or kEveryStream.
    uint64_t stream = 0;
    bool overflows = false;

    auto operator<=>(const Key&) const = default;
  };

  struct Counter {
    explicit Counter(uint32_t index) : index(index) {}

    const uint32_t index;
    // Held while a value is picked and queued, so that a stream stores them in rising order.
    std::mutex mutex;
    Key key;
    // Made at first need, if the key says so.
    StreamHandle overflow = nullptr;
    uint64_t issued = 0;
    Time issued_at;
    // The values of the stores that may not have landed, and of the events, from the oldest on.
    std::deque<uint64_t> stores;
    std::deque<std::pair<uint64_t, Streams::Event>> events;
  };

  std::optional<Mark> mark(Stream stream, Reader reader);
  std::pair<Counter&, std::unique_lock<std::mutex>> lock_counter(Key key);
  Counter& counter_for(Key key);

  // These need the counter's lock.
  size_t queued_stores(Counter& counter);
  void queue_store(Counter& counter, StreamHandle stream, uint64_t value);
  Mark add_event(Counter& counter, Streams::Event event);
  void store_newest(Counter& counter, size_t most_stores);
  void poll_events(Counter& counter);

  Words words_;
  std::mutex mutex_;
  std::deque<Counter> counters_;
  std::map<Key, Counter*> by_key_;
  std::atomic<size_t> events_ = 0;
};

}  // namespace ipcrc
