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
  // Marks each stream. One that is capturing is put off, because nothing may be queued on it.
  void add(Marks& marks, const StreamSet& streams) {
    for (const Stream stream : streams) {
      const std::optional<Mark> mark = marks.mark(stream);
      if (!mark) {
        capturing_.add(stream);
      } else if (!marks.arrived(*mark)) {
        marks_.push_back(*mark);
      }
    }
  }

  bool passed() const { return marks_.empty() && capturing_.empty(); }

 private:
  template <class>
  friend class Waitlist;

  std::vector<Mark> marks_;
  StreamSet capturing_;
};

// Not thread-safe. A poll costs one load for each busy stream, however many items wait.
template <class Item>
class Waitlist {
 public:
  explicit Waitlist(Marks& marks) : marks_(marks) {}

  // Whether a later take_passed() could give anything, before any capture ends.
  bool needs_polling() const { return !by_mark_.empty(); }

  void add(Item item, Fence fence) {
    if (!fence.capturing_.empty()) return put_off_.push_back({std::move(item), std::move(fence)});
    Mark first;
    if (!fence.marks_.empty()) {
      first = fence.marks_.back();
      fence.marks_.pop_back();
    }
    by_mark_.emplace(first, Entry{std::move(item), std::move(fence)});
  }

  // Marks the streams whose capture has ended. Only the program's own threads may call this: a
  // background thread could lose a race with the next capture, and queue its mark inside it.
  void resume_after_capture() {
    for (Entry& entry : std::exchange(put_off_, {})) {
      entry.fence.add(marks_, std::exchange(entry.fence.capturing_, {}));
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
        add(std::move(entry.item), std::move(entry.fence));
      }
    }
  }

 private:
  struct Entry {
    Item item;
    Fence fence;
  };

  Marks& marks_;
  // Each entry is filed under one of its marks, and moves on to the next when that arrives.
  std::multimap<Mark, Entry> by_mark_;
  std::vector<Entry> put_off_;
};

}  // namespace ipcrc
