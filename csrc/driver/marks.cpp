#include "driver/marks.h"

#include <stdexcept>

namespace ipcrc {

std::optional<Mark> Marks::mark(Stream stream) {
  Streams* streams = stream.driver->streams();
  if (streams == nullptr) return Mark{};
  const Streams::State state = streams->state(stream.handle);
  if (state == Streams::State::kIdle) return Mark{};
  if (state == Streams::State::kCapturing) return std::nullopt;

  const StreamKey key{streams, streams->id(stream.handle)};
  while (true) {
    Counter& counter = counter_for(key);
    std::lock_guard lock(counter.mutex);
    // Another stream may have taken the counter over since the look-up.
    if (counter.stream == key) return queue_mark(counter, stream);
  }
}

Mark Marks::queue_mark(Counter& counter, Stream stream) {
  Streams& streams = *stream.driver->streams();
  const uint64_t value = counter.issued + 1;
  if (value - words_[counter.index].load(std::memory_order_relaxed) <= kMostQueuedStores) {
    streams.write_word(stream.handle, words_.address_for(streams, counter.index), value);
  } else {
    counter.events.emplace_back(value, streams.record_event(stream.handle));
    events_.fetch_add(1, std::memory_order_relaxed);
  }
  counter.issued = value;
  return {counter.index, value};
}

Marks::Counter& Marks::counter_for(StreamKey stream) {
  std::lock_guard lock(mutex_);
  if (const auto known = by_stream_.find(stream); known != by_stream_.end()) return *known->second;
  if (counters_.size() < Words::kCount) counters_.emplace_back(counters_.size());
  // A counter with nothing outstanding can serve any stream, since its values go on rising.
  for (auto counter = counters_.rbegin(); counter != counters_.rend(); ++counter) {
    std::unique_lock idle(counter->mutex, std::try_to_lock);
    if (!idle || !counter->events.empty() || !arrived({counter->index, counter->issued})) continue;
    by_stream_.erase(counter->stream);
    counter->stream = stream;
    return *(by_stream_[stream] = &*counter);
  }
  throw std::runtime_error("more than " + std::to_string(Words::kCount) +
                           " streams are busy at once. Synchronise some of them.");
}

bool Marks::all_arrived() {
  advance();
  std::lock_guard lock(mutex_);
  for (Counter& counter : counters_) {
    std::unique_lock quiet(counter.mutex, std::try_to_lock);
    if (!quiet || !arrived({counter.index, counter.issued})) return false;
  }
  return true;
}

void Marks::advance() {
  if (!needs_advancing()) return;
  std::lock_guard lock(mutex_);
  for (Counter& counter : counters_) {
    // A thread that holds it may be stuck behind a full stream. The next call will do.
    std::unique_lock quiet(counter.mutex, std::try_to_lock);
    if (!quiet) continue;
    Word& word = words_[counter.index];
    auto& events = counter.events;
    while (!events.empty() && counter.stream.first->finish_event(events.front().second)) {
      // Earlier stores have landed by now, but so may a later one: never lower the counter.
      const uint64_t value = events.front().first;
      uint64_t seen = word.load(std::memory_order_relaxed);
      while (seen < value && !word.compare_exchange_weak(seen, value, std::memory_order_release)) {
      }
      events.pop_front();
      events_.fetch_sub(1, std::memory_order_relaxed);
    }
  }
}

}  // namespace ipcrc
