// The part of Pool that follows its extents into sleep and out of it.
#include "heap/pool.h"
#include "memory/range_map.h"

namespace ipcrc {

void Pool::set_asleep(Extent& extent, bool asleep) {
  extent.asleep = asleep;
  sleeping_bytes_ += asleep ? extent.range().size : -extent.range().size;
}

bool Pool::is_on_sleeping_extent(const Block& block) const {
  bool any = false;
  if (sleeping_bytes_ == 0) return any;
  for_each_overlapping(extents_, block.range(), [&](const auto& one) { any |= one->asleep; });
  return any;
}

// A merge may end the record of the block that is being visited, but never that of an earlier one.
// So both of these go from the last block to the first.

void Pool::put_blocks_to_sleep(Sleep how, std::vector<Range>& kept) {
  std::vector<Block*> blocks;
  for_each_record([&](Block& block) {
    if (block.sleep == Sleep::kAwake && is_on_sleeping_extent(block)) {
      blocks.push_back(&block);
    }
  });
  kept.reserve(kept.size() + blocks.size());
  has_sleeping_blocks_ |= !blocks.empty();
  for (; !blocks.empty(); blocks.pop_back()) {
    Block& block = *blocks.back();
    block.sleep = block.slot == kNoSlot ? how : Sleep::kShared;
    if (block.sleep == Sleep::kKeptEvenIfFree || (block.sleep == Sleep::kKept && block.in_use())) {
      kept.push_back(block.range());
    }
    if (block.state != Block::State::kFree) continue;
    free_.remove(block);
    make_dormant(block);
  }
}

void Pool::wake_blocks() {
  if (!has_sleeping_blocks_) return;
  std::vector<Block*> blocks;
  for_each_record([&](Block& block) {
    if (block.sleep != Sleep::kAwake && block.usable() && !is_on_sleeping_extent(block)) {
      blocks.push_back(&block);
    }
  });
  has_sleeping_blocks_ = sleeping_bytes_ != 0;
  for (; !blocks.empty(); blocks.pop_back()) {
    Block& block = *blocks.back();
    block.sleep = Sleep::kAwake;
    if (block.state == Block::State::kDormant) make_free(block);
  }
}

void Pool::list_dormant_extents(std::vector<FreeExtent>& free) const {
  if (!has_sleeping_blocks_) return;
  for_each_record([&](Block& block) {
    if (block.state == Block::State::kDormant) list_extents_in(block, free);
  });
}

}  // namespace ipcrc
