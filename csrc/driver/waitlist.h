// Things that wait until some streams have passed the point where they were dropped.
#pragma once

#include <algorithm>
#include <map>
#include <vector>

#include "driver/marks.h"

namespace ipcrc {

// One point in the order of several streams.
class Fence {
 public:
  // Marks each stream. During a capture that is put off: any stream may join it at any moment, and
  // the mark would become a node of its graph.
  void add(Marks& marks, const StreamSet& streams) {
    for (const Stream stream : streams) {
      const Captures::Pause pause = stream.driver->captures().try_pause();
      note(marks, stream, pause ? marks.mark(stream) : std::nullopt);
    }
  }

  // Marks a stream that exists now and may not after a capture, unless it is capturing itself.
  void add_at_once(Marks& marks, Stream stream) { note(marks, stream, marks.mark(stream)); }

  bool passed() const { return marks_.empty() && put_off_.empty(); }

 private:
  template <class>
  friend class Waitlist;

  void note(const Marks& marks, Stream stream, std::optional<Mark> mark) {
    if (!mark) {
      put_off_.add(stream);
    } else if (!marks.arrived(*mark)) {
      marks_.push_back(*mark);
    }
  }
  void retry(Marks& marks) { add(marks, std::exchange(put_off_, {})); }

  std::vector<Mark> marks_;
  StreamSet put_off_;
};

// Not thread-safe. A poll costs one load for each busy stream, however many items wait.
template <class Item>
class Waitlist {
 public:
  explicit Waitlist(Marks& marks) : marks_(marks) {}

  // Whether a later take_passed() could give anything, before any capture ends.
  bool needs_polling() const { return !by_mark_.empty(); }
  bool has_put_off() const { return !put_off_.empty(); }

  // Only the program's own threads may call these two. They may mark a stream, and a background
  // thread could lose a race with a foreign capture that begins on it.

  void add(Item item, Fence fence) {
    // The capture may have ended, and resume_after_capture() have run, since the fence was made.
    fence.retry(marks_);
    file({std::move(item), std::move(fence)});
  }

  // Marks the streams that were put off.
  void resume_after_capture() {
    for (Entry& entry : std::exchange(put_off_, {})) {
      add(std::move(entry.item), std::move(entry.fence));
    }
  }

  // Removes each item whose streams have all passed its fence, and hands it to `take`.
  template <class Take>
  void take_passed(Take take) {
    if (by_mark_.empty()) return;
    marks_.advance();
    auto next = by_mark_.begin();
    while (next != by_mark_.end()) {
      if (!marks_.arrived(next->first)) {
        next = by_mark_.lower_bound({next->first.counter + 1, 0});
        continue;
      }
      Entry entry = std::move(next->second);
      next = by_mark_.erase(next);
      std::erase_if(entry.fence.marks_, [this](Mark mark) { return marks_.arrived(mark); });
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
    Fence fence;
  };

  void file(Entry entry) {
    if (!entry.fence.put_off_.empty()) return put_off_.push_back(std::move(entry));
    Mark first;
    if (!entry.fence.marks_.empty()) {
      first = entry.fence.marks_.back();
      entry.fence.marks_.pop_back();
    }
    by_mark_.emplace(first, std::move(entry));
  }

  Marks& marks_;
  // Each entry is filed under one of its marks, and moves on to the next when that arrives.
  std::multimap<Mark, Entry> by_mark_;
  std::vector<Entry> put_off_;
};

}  // namespace ipcrc
