#include "heap/snapshot.h"

#include <algorithm>

#include "memory/range_map.h"

namespace ipcrc {

std::vector<SegmentView> snapshot(Heap& heap, PoolId only) {
  heap.finish_waiting();
  std::vector<SegmentView> segments;
  heap.for_each_pool([&](const Pool& pool) {
    if (only != kDefaultPool && pool.id() != only) return;
    pool.for_each_block([&](const Block& block) {
      if (!block.usable()) return;
      const bool asleep = block.sleep != Sleep::kAwake;
      if (block.before == nullptr || !block.before->usable() || segments.back().asleep != asleep) {
        segments.push_back({{block.address, 0},
                            PoolArena::containing(block.address)->range(),
                            pool.parent().stream().handle,
                            pool.id(),
                            pool.size_class(),
                            pool.traits().fixed,
                            first_reaching(pool.extents(), block.address)->second->id(),
                            {},
                            &pool.parent().region(),
                            asleep,
                            pool.traits().classic});
      }
      segments.back().range.size += block.size;
      segments.back().blocks.push_back({block.size, block.active() ? block.requested : 0,
                                        block.allocated(), block.active(),
                                        block.extras ? block.extras->stack : nullptr});
    });
  });
  std::ranges::sort(segments, {}, &SegmentView::range);
  return segments;
}

}  // namespace ipcrc
