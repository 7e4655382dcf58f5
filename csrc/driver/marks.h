// Marks say how far a stream has got, by a load from memory and with no driver call.
//
// A busy stream has a counter that only rises. A mark queues a store of the counter's next value,
// and has arrived once the counter shows it. Other processes map the counters too.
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
  // A CUDA stream takes about 1,000 commands behind a running kernel, and then blocks its caller.
  // Events don't count towards that. So past this many, marks are events, which advance() turns
  // into stores.
  static constexpr uint64_t kMostQueuedStores = 256;

  Marks() : words_("ipcrc-marks") {}

  // A mark behind all that is queued on `stream`, or nothing if it is capturing.
  std::optional<Mark> mark(Stream stream);

  // Acquire: pairs with the stream's store, or with the release in advance().
  bool arrived(Mark mark) const {
    return words_[mark.counter].load(std::memory_order_acquire) >= mark.value;
  }

  // Whether some marks will arrive only through advance(). Relaxed: a hint for pollers.
  bool needs_advancing() const { return events_.load(std::memory_order_relaxed) != 0; }
  void advance();
  // Whether every mark made so far has arrived.
  bool all_arrived();

  const Descriptor& file() const { return words_.file(); }

 private:
  using StreamKey = std::pair<Streams*, uint64_t>;

  struct Counter {
    explicit Counter(uint32_t index) : index(index) {}

    const uint32_t index;
    // Held while a value is picked and queued, so that a stream stores them in rising order.
    std::mutex mutex;
    StreamKey stream{};
    uint64_t issued = 0;
    std::deque<std::pair<uint64_t, Streams::Event>> events;
  };

  Counter& counter_for(StreamKey stream);
  Mark queue_mark(Counter& counter, Stream stream);

  Words words_;
  std::mutex mutex_;
  std::deque<Counter> counters_;
  std::map<StreamKey, Counter*> by_stream_;
  std::atomic<size_t> events_ = 0;
};

}  // namespace ipcrc
