// The blocks of one stream that were freed during its capture, and that other streams of that
// capture have used. Not thread-safe.
//
// No fence can be polled inside a graph. But the graph's edges show when the block's own stream
// comes after each of those uses, and from then on the capture can use the block again.
#pragma once

#include <unordered_set>

#include "driver/captures.h"
#include "heap/block.h"

namespace ipcrc {

class CapturedFrees {
 public:
  struct Entry {
    Block* block;
    StreamSet streams;
    Streams::CaptureId capture;
    // The nodes that those streams had come to at the free.
    std::vector<Streams::Node> last_uses;
  };

  CapturedFrees(Stream stream, Captures& captures) : stream_(stream), captures_(captures) {}

  // Nothing unless `streams`, the block's own and the calling thread all take part in one capture,
  // into `pool`. Needs no lock.
  std::optional<Entry> locate(Block& block, PoolId pool, const StreamSet& streams) const;
  void add(Entry entry) { entries_.push_back(std::move(entry)); }

  // Removes the blocks that the stream may use now. Only a thread that allocates on it may ask.
  std::vector<Block*> take_reusable();
  // Removes all, if no capture is under way.
  std::vector<Entry> take_after_capture();

 private:
  void add_ancestors(std::vector<Streams::Node> nodes);

  const Stream stream_;
  Captures& captures_;
  std::vector<Entry> entries_;
  // The nodes of `capture_` that the stream's next one is known to come after.
  Streams::CaptureId capture_ = Streams::kNoCapture;
  std::unordered_set<Streams::Node> behind_;
};

}  // namespace ipcrc
