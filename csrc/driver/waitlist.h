// Things that wait until some streams have passed the point where they were dropped.
#pragma once

#include <algorithm>
#include <map>
#include <vector>

#include "driver/stream_fences.h"

namespace ipcrc {

// One point in the order of several streams.
class FenceSet {
 public:
  // Records a fence on each stream. During a capture that is put off: any stream may join the
  // capture at any moment, and the fence would become a node of its graph.
  void add(StreamFences& fences, const StreamSet& streams) {
    for (const Stream stream : streams) {
      if (stream.ends_at_drop) {
        // It exists now and may not after the capture, so this can't be put off.
        const Stream for_now{stream.driver, stream.handle};
        note(fences, for_now, fences.record(for_now));
        continue;
      }
      const Captures::Pause pause = fences.captures().of(*stream.driver).try_pause();
      note(fences, stream, pause ? fences.record(stream) : std::nullopt);
    }
  }

  bool passed() const { return fences_.empty() && put_off_.empty(); }

 private:
  template <class>
  friend class Waitlist;

  void note(const StreamFences& fences, Stream stream, std::optional<StreamFence> fence) {
    if (!fence) {
      put_off_.add(stream);
    } else if (!fences.passed(*fence)) {
      fences_.push_back(*fence);
    }
  }
  void retry(StreamFences& fences) { add(fences, std::exchange(put_off_, {})); }

  std::vector<StreamFence> fences_;
  StreamSet put_off_;
};

// Not thread-safe. A poll costs one load for each busy stream, however many items wait.
template <class Item>
class Waitlist {
 public:
  explicit Waitlist(StreamFences& fences) : fences_(fences) {}

  // Whether a later take_passed() could give anything, before any capture ends.
  bool needs_polling() const { return !by_fence_.empty(); }
  bool has_put_off() const { return !put_off_.empty(); }

  // Only the program's own threads may call these two. They may fence a stream, and a background
  // thread could lose a race with a foreign capture that begins on it.

  void add(Item item, FenceSet fence) {
    // The capture may have ended, and resume_after_capture() have run, since the fence was made.
    fence.retry(fences_);
    file({std::move(item), std::move(fence)});
  }

  // Fences the streams that were put off.
  void resume_after_capture() {
    for (Entry& entry : std::exchange(put_off_, {})) {
      add(std::move(entry.item), std::move(entry.fence));
    }
  }

  // Removes each item whose streams have all passed its fence, and hands it to `take`.
  template <class Take>
  void take_passed(Take take) {
    if (by_fence_.empty()) return;
    fences_.advance();
    auto next = by_fence_.begin();
    while (next != by_fence_.end()) {
      if (!fences_.passed(next->first)) {
        next = by_fence_.lower_bound({next->first.counter + 1, 0});
        continue;
      }
      Entry entry = std::move(next->second);
      next = by_fence_.erase(next);
      std::erase_if(entry.fence.fences_,
                    [this](StreamFence fence) { return fences_.passed(fence); });
      if (entry.fence.passed()) {
        take(std::move(entry.item));
      } else {
        file(std::move(entry));
      }
    }
  }

 private:
  struct Entry {
    Item item;
    FenceSet fence;
  };

  void file(Entry entry) {
    if (!entry.fence.put_off_.empty()) return put_off_.push_back(std::move(entry));
    StreamFence first;
    if (!entry.fence.fences_.empty()) {
      first = entry.fence.fences_.back();
      entry.fence.fences_.pop_back();
    }
    by_fence_.emplace(first, std::move(entry));
  }

  StreamFences& fences_;
  // Each entry is filed under one of its fences, and moves on to the next when that is passed.
  std::multimap<StreamFence, Entry> by_fence_;
  std::vector<Entry> put_off_;
};

}  // namespace ipcrc
