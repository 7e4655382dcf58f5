#include "driver/stream_fences.h"

#include <stdexcept>

namespace ipcrc {

std::optional<StreamFence> StreamFences::record(Stream stream, Reader reader) {
  Streams* streams = stream.driver->streams();
  if (streams == nullptr) return StreamFence{};
  if (!stream.lasts && stream.handle != streams->current().handle) {
    const Captures::Pause pause = captures_.of(*stream.driver).try_pause();
    if (!pause || is_capturing(current_stream(*stream.driver))) return std::nullopt;
    const auto [timeline, lock] = lock_timeline({streams, kEveryStream});
    if (const Streams::Event event = streams->record_event_on_all())
      return add_event(timeline, event);
  }
  const Streams::State state = streams->state(stream.handle);
  if (state == Streams::State::kIdle) return StreamFence{};
  if (state == Streams::State::kCapturing) return std::nullopt;

  const uint64_t id = streams->id(stream.handle);
  {
    const auto [timeline, lock] = lock_timeline({streams, id});
    if (queued_stores(timeline) <
        (reader == Reader::kPeer ? kMostQueuedStores : kMostLocalStores)) {
      queue_store(timeline, stream.handle, timeline.issued + 1);
      return StreamFence{timeline.index, ++timeline.issued};
    }
    if (reader == Reader::kThisProcess)
      return add_event(timeline, streams->record_event(stream.handle));
  }
  const auto [timeline, lock] = lock_timeline({streams, id, true});
  if (timeline.overflow == nullptr) timeline.overflow = streams->create_stream();
  const StreamFence fence = add_event(timeline, streams->record_event(stream.handle));
  timeline.issued_at = Clock::now();
  store_newest(timeline, kMostOverflowStores);
  return fence;
}

std::pair<StreamFences::Timeline&, std::unique_lock<Mutex<LockRank::kTimeline>>>
StreamFences::lock_timeline(Key key) {
  while (true) {
    Timeline& timeline = timeline_for(key);
    std::unique_lock lock(timeline.mutex);
    // Another stream may have taken the timeline over since the look-up.
    if (timeline.key == key) return {timeline, std::move(lock)};
  }
}

StreamFences::Timeline& StreamFences::timeline_for(Key key) {
  std::lock_guard lock(mutex_);
  if (const auto known = by_key_.find(key); known != by_key_.end()) return *known->second;
  if (timelines_.size() < MappedCounters::kCount) timelines_.emplace_back(timelines_.size());
  // A timeline with nothing outstanding can serve any stream, since its values go on rising.
  for (auto timeline = timelines_.rbegin(); timeline != timelines_.rend(); ++timeline) {
    std::unique_lock idle(timeline->mutex, std::try_to_lock);
    if (!idle || !timeline->events.empty() || !passed({timeline->index, timeline->issued}))
      continue;
    if (timeline->overflow)
      timeline->key.streams->destroy_stream(std::exchange(timeline->overflow, {}));
    by_key_.erase(timeline->key);
    timeline->key = key;
    return *(by_key_[key] = &*timeline);
  }
  throw std::runtime_error("more than " + std::to_string(MappedCounters::kCount) +
                           " streams are busy at once. Synchronise some of them.");
}

size_t StreamFences::queued_stores(Timeline& timeline) {
  auto& stores = timeline.stores;
  while (!stores.empty() && passed({timeline.index, stores.front()})) stores.pop_front();
  return stores.size();
}

void StreamFences::queue_store(Timeline& timeline, StreamHandle stream, uint64_t value) {
  Streams& streams = *timeline.key.streams;
  streams.write_word(stream, counters_.address_for(streams, timeline.index), value);
  timeline.stores.push_back(value);
}

StreamFence StreamFences::add_event(Timeline& timeline, Streams::Event event) {
  timeline.events.emplace_back(timeline.issued + 1, event);
  events_.fetch_add(1, std::memory_order_relaxed);
  return {timeline.index, ++timeline.issued};
}

// Turns the newest fence from an event into a store, which passes the earlier fences too. Those
// keep their events: the work between them and the newest may be waiting for a peer that waits for
// them.
void StreamFences::store_newest(Timeline& timeline, size_t most_stores) {
  if (timeline.overflow == nullptr || timeline.events.empty()) return;
  const auto [value, event] = timeline.events.back();
  if (value != timeline.issued || queued_stores(timeline) >= most_stores) return;
  timeline.key.streams->wait_event(timeline.overflow, event);
  queue_store(timeline, timeline.overflow, value);
  timeline.key.streams->discard_event(event);
  timeline.events.pop_back();
  events_.fetch_sub(1, std::memory_order_relaxed);
}

void StreamFences::poll_events(Timeline& timeline) {
  Word& word = counters_[timeline.index];
  while (!timeline.events.empty()) {
    const auto [value, event] = timeline.events.front();
    // An overflow stream lags behind its events, and an earlier store that landed now would lower
    // the counter.
    if (queued_stores(timeline) > 0 && timeline.stores.front() < value) return;
    if (!timeline.key.streams->finish_event(event)) return;
    // A later store may land at any moment.
    uint64_t seen = word.load(std::memory_order_relaxed);
    while (seen < value && !word.compare_exchange_weak(seen, value, std::memory_order_release)) {
    }
    timeline.events.pop_front();
    events_.fetch_sub(1, std::memory_order_relaxed);
  }
}

void StreamFences::advance() {
  if (!needs_advancing()) return;
  std::lock_guard lock(mutex_);
  for (Timeline& timeline : timelines_) {
    // A thread that holds it may be stuck behind a full stream. The next call will do.
    std::unique_lock quiet(timeline.mutex, std::try_to_lock);
    if (!quiet) continue;
    poll_events(timeline);
    if (timeline.overflow != nullptr && Clock::now() - timeline.issued_at >= kBurstGap) {
      store_newest(timeline, kMostStoresAfterBursts);
    }
  }
}

void StreamFences::end_bursts() {
  if (!needs_advancing()) return;
  std::lock_guard lock(mutex_);
  for (const auto& [key, timeline] : by_key_) {
    if (!key.overflows) continue;
    // An overflow stream is never full, so its timeline is never locked for long.
    std::lock_guard quiet(timeline->mutex);
    store_newest(*timeline, kMostStoresOfAll);
  }
}

bool StreamFences::all_passed() {
  advance();
  std::lock_guard lock(mutex_);
  for (Timeline& timeline : timelines_) {
    std::unique_lock quiet(timeline.mutex, std::try_to_lock);
    if (!quiet || !passed({timeline.index, timeline.issued})) return false;
  }
  return true;
}

}  // namespace ipcrc
