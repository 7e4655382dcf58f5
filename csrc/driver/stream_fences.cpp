#include "driver/stream_fences.h"

#include <stdexcept>

namespace ipcrc {

std::optional<StreamFence> StreamFences::record(Stream stream, Reader reader) {
  Streams* streams = stream.driver->streams();
  if (streams == nullptr) return StreamFence{};
  if (!stream.lasts && stream.handle != streams->current()) {
    const Captures::Pause pause = stream.driver->captures().try_pause();
    if (!pause || is_capturing({stream.driver, streams->current()})) return std::nullopt;
    const auto [counter, lock] = lock_timeline({streams, kEveryStream});
    if (const Streams::Event event = streams->record_event_on_all())
      return add_event(counter, event);
  }
  const Streams::State state = streams->state(stream.handle);
  if (state == Streams::State::kIdle) return StreamFence{};
  if (state == Streams::State::kCapturing) return std::nullopt;

  const uint64_t id = streams->id(stream.handle);
  {
    const auto [counter, lock] = lock_timeline({streams, id});
    if (queued_stores(counter) < (reader == Reader::kPeer ? kMostQueuedStores : kMostLocalStores)) {
      queue_store(counter, stream.handle, counter.issued + 1);
      return StreamFence{counter.index, ++counter.issued};
    }
    if (reader == Reader::kThisProcess)
      return add_event(counter, streams->record_event(stream.handle));
  }
  const auto [counter, lock] = lock_timeline({streams, id, true});
  if (counter.overflow == nullptr) counter.overflow = streams->create_stream();
  const StreamFence fence = add_event(counter, streams->record_event(stream.handle));
  counter.issued_at = Clock::now();
  store_newest(counter, kMostOverflowStores);
  return fence;
}

std::pair<StreamFences::Timeline&, std::unique_lock<Mutex<LockRank::kTimeline>>>
StreamFences::lock_timeline(Key key) {
  while (true) {
    Timeline& counter = timeline_for(key);
    std::unique_lock lock(counter.mutex);
    // Another stream may have taken the counter over since the look-up.
    if (counter.key == key) return {counter, std::move(lock)};
  }
}

StreamFences::Timeline& StreamFences::timeline_for(Key key) {
  std::lock_guard lock(mutex_);
  if (const auto known = by_key_.find(key); known != by_key_.end()) return *known->second;
  if (timelines_.size() < MappedCounters::kCount) timelines_.emplace_back(timelines_.size());
  // A counter with nothing outstanding can serve any stream, since its values go on rising.
  for (auto counter = timelines_.rbegin(); counter != timelines_.rend(); ++counter) {
    std::unique_lock idle(counter->mutex, std::try_to_lock);
    if (!idle || !counter->events.empty() || !passed({counter->index, counter->issued})) continue;
    if (counter->overflow)
      counter->key.streams->destroy_stream(std::exchange(counter->overflow, {}));
    by_key_.erase(counter->key);
    counter->key = key;
    return *(by_key_[key] = &*counter);
  }
  throw std::runtime_error("more than " + std::to_string(MappedCounters::kCount) +
                           " streams are busy at once. Synchronise some of them.");
}

size_t StreamFences::queued_stores(Timeline& counter) {
  auto& stores = counter.stores;
  while (!stores.empty() && passed({counter.index, stores.front()})) stores.pop_front();
  return stores.size();
}

void StreamFences::queue_store(Timeline& counter, StreamHandle stream, uint64_t value) {
  Streams& streams = *counter.key.streams;
  streams.write_word(stream, counters_.address_for(streams, counter.index), value);
  counter.stores.push_back(value);
}

StreamFence StreamFences::add_event(Timeline& counter, Streams::Event event) {
  counter.events.emplace_back(counter.issued + 1, event);
  events_.fetch_add(1, std::memory_order_relaxed);
  return {counter.index, ++counter.issued};
}

// Turns the last fence into a store, which speaks for the earlier ones too. Those keep their
// events, since what lies between them and the last one may wait for their readers.
void StreamFences::store_newest(Timeline& counter, size_t most_stores) {
  if (counter.overflow == nullptr || counter.events.empty()) return;
  const auto [value, event] = counter.events.back();
  if (value != counter.issued || queued_stores(counter) >= most_stores) return;
  counter.key.streams->wait_event(counter.overflow, event);
  queue_store(counter, counter.overflow, value);
  counter.key.streams->discard_event(event);
  counter.events.pop_back();
  events_.fetch_sub(1, std::memory_order_relaxed);
}

void StreamFences::poll_events(Timeline& counter) {
  Word& word = counters_[counter.index];
  while (!counter.events.empty()) {
    const auto [value, event] = counter.events.front();
    // An overflow stream lags behind its events, and an earlier store that landed now would lower
    // the counter.
    if (queued_stores(counter) > 0 && counter.stores.front() < value) return;
    if (!counter.key.streams->finish_event(event)) return;
    // A later store may land at any moment.
    uint64_t seen = word.load(std::memory_order_relaxed);
    while (seen < value && !word.compare_exchange_weak(seen, value, std::memory_order_release)) {
    }
    counter.events.pop_front();
    events_.fetch_sub(1, std::memory_order_relaxed);
  }
}

void StreamFences::advance() {
  if (!needs_advancing()) return;
  std::lock_guard lock(mutex_);
  for (Timeline& counter : timelines_) {
    // A thread that holds it may be stuck behind a full stream. The next call will do.
    std::unique_lock quiet(counter.mutex, std::try_to_lock);
    if (!quiet) continue;
    poll_events(counter);
    if (counter.overflow != nullptr && Clock::now() - counter.issued_at >= kBurstGap) {
      store_newest(counter, kMostStoresAfterBursts);
    }
  }
}

void StreamFences::end_bursts() {
  if (!needs_advancing()) return;
  std::lock_guard lock(mutex_);
  for (const auto& [key, counter] : by_key_) {
    if (!key.overflows) continue;
    // An overflow stream is never full, so its counter is never locked for long.
    std::lock_guard quiet(counter->mutex);
    store_newest(*counter, kMostStoresOfAll);
  }
}

bool StreamFences::all_passed() {
  advance();
  std::lock_guard lock(mutex_);
  for (Timeline& counter : timelines_) {
    std::unique_lock quiet(counter.mutex, std::try_to_lock);
    if (!quiet || !passed({counter.index, counter.issued})) return false;
  }
  return true;
}

}  // namespace ipcrc
