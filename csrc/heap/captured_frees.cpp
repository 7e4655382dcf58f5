#include "heap/captured_frees.h"

#include <algorithm>

namespace ipcrc {

std::optional<CapturedFrees::Entry> CapturedFrees::locate(Block& block, PoolId pool,
                                                          const StreamSet& streams) const {
  if (!captures_.reuses_recorded_blocks() || !captures_.under_way(pool)) return std::nullopt;
  Streams& driver = *stream_.driver->streams();
  const Streams::CaptureId capture = driver.capture_of(driver.current().handle);
  if (capture == Streams::kNoCapture || captures_.pool_of(capture) != pool) return std::nullopt;
  Entry entry{&block, streams, capture, {}};
  for (const Stream stream : streams) {
    if (stream.driver != stream_.driver || !stream.lasts) return std::nullopt;
    const auto nodes = driver.last_nodes(stream.handle, capture);
    if (!nodes) return std::nullopt;
    entry.last_uses.insert(entry.last_uses.end(), nodes->begin(), nodes->end());
  }
  return entry;
}

std::vector<Block*> CapturedFrees::take_reusable() {
  std::vector<Block*> blocks;
  if (entries_.empty()) return blocks;
  Streams& driver = *stream_.driver->streams();
  const Streams::CaptureId capture = driver.capture_of(stream_.handle);
  const auto nodes = driver.last_nodes(stream_.handle, capture);
  if (!nodes) return blocks;
  if (std::exchange(capture_, capture) != capture) behind_.clear();
  add_ancestors(*nodes);
  const auto is_behind = [this](Streams::Node node) { return behind_.contains(node); };
  blocks.reserve(entries_.size());
  std::erase_if(entries_, [&](const Entry& entry) {
    const bool reusable =
        entry.capture == capture && std::ranges::all_of(entry.last_uses, is_behind);
    if (reusable) blocks.push_back(entry.block);
    return reusable;
  });
  return blocks;
}

// Each node is visited once in a capture, however often this is called.
void CapturedFrees::add_ancestors(std::vector<Streams::Node> nodes) {
  while (!nodes.empty()) {
    const Streams::Node node = nodes.back();
    nodes.pop_back();
    if (!behind_.insert(node).second) continue;
    std::ranges::copy(stream_.driver->streams()->nodes_before(node), std::back_inserter(nodes));
  }
}

std::vector<CapturedFrees::Entry> CapturedFrees::take_after_capture() {
  if ((entries_.empty() && behind_.empty()) || captures_.under_way()) return {};
  behind_ = {};
  return std::exchange(entries_, {});
}

}  // namespace ipcrc
