#include "heap/sleeping.h"

#include <algorithm>
#include <set>

#include "memory/range_map.h"

namespace ipcrc {
namespace {

// A replay bypasses the heap. So one graph's results, such as what a forward pass saves for its
// backward pass, may lie in blocks that are free.
bool graphs_use_free_blocks(Heap& heap, const Pool& pool) {
  if (pool.id() == kDefaultPool) return false;
  const PoolTraits traits = heap.private_pools().traits(pool.id());
  return pool.id() == kForeignGraphs || traits.captured || traits.recycled;
}

// For each extent that has shared blocks, the hull of its part of them.
std::map<const Extent*, Range> shared_ranges(const Pool& pool) {
  std::map<const Extent*, Range> ranges;
  pool.for_each_block([&](const Block& block) {
    if (block.slot == kNoSlot) return;
    for_each_overlapping(pool.extents(), block.range(), [&](const auto& extent) {
      Range& range = ranges[extent.get()];
      range = hull(range, overlap(block.range(), extent->range()));
    });
  });
  return ranges;
}

bool may_sleep(const Extent& extent, Range shared, const SleepLimits& limits) {
  if (extent.id() <= limits.newest_inherited) return false;
  const auto allowed = limits.shared.find(extent.id());
  return shared.size == 0 || (allowed != limits.shared.end() && allowed->second.contains(shared));
}

void sort_by_address(SleepingPart& part) {
  std::ranges::sort(part.extents, {}, &Extent::range);
  std::ranges::sort(part.kept);
}

}  // namespace

FallingAsleep start_sleep(Heap& heap, const Region& region, bool keep, const SleepLimits& limits) {
  FallingAsleep part;
  for (StreamPools* pools : heap.all_streams(&region)) {
    if (pools->stream().handle == kNoStream) continue;
    pools->change_pools([&](Pool& pool) {
      std::map<const Extent*, Range> shared = shared_ranges(pool);
      // NCCL registers the fixed segments that its tracker hears of.
      const bool tracked = pool.traits().fixed && heap.journal().has_tracker();
      for (const auto& [start, extent] : pool.extents()) {
        if (extent->asleep) continue;
        if (region.classic || tracked || !extent->keeper.expired()) {
          part.registered_bytes += extent->range().size;
        } else if (may_sleep(*extent, shared[extent.get()], limits)) {
          part.extents.push_back(extent);
          if (!limits.shared.contains(extent->id()) && std::exchange(extent->exported, false))
            part.exported.push_back(extent.get());
          pools->set_asleep(pool, *extent, true);
        }
      }
      const Sleep if_kept =
          graphs_use_free_blocks(heap, pool) ? Sleep::kKeptEvenIfFree : Sleep::kKept;
      pool.put_blocks_to_sleep(keep ? if_kept : Sleep::kLost, part.kept);
    });
  }
  heap.journal().flush();
  sort_by_address(part);
  return part;
}

SleepingPart sleeping_part(Heap& heap, const Region& region) {
  SleepingPart part;
  for (StreamPools* pools : heap.all_streams(&region)) {
    pools->for_each_pool([&](const Pool& pool) {
      if (pool.sleeping_bytes() == 0) return;
      for (const auto& [start, extent] : pool.extents()) {
        if (extent->asleep) part.extents.push_back(extent);
      }
      pool.for_each_block([&](const Block& block) {
        const bool kept = block.sleep == Sleep::kKept || block.sleep == Sleep::kKeptEvenIfFree;
        if (kept && block.usable()) part.kept.push_back(block.range());
      });
    });
  }
  sort_by_address(part);
  return part;
}

void end_sleep(Heap& heap, const Region& region,
               const std::vector<std::shared_ptr<Extent>>& extents) {
  const std::set<std::shared_ptr<Extent>> waking(extents.begin(), extents.end());
  for (StreamPools* pools : heap.all_streams(&region)) {
    pools->change_pools([&](Pool& pool) {
      for (const auto& [start, extent] : pool.extents()) {
        if (waking.contains(extent)) pools->set_asleep(pool, *extent, false);
      }
      pool.wake_blocks();
    });
  }
  heap.journal().flush();
}

std::optional<SleepOfBlock> sleep_at(Address address) {
  if (const std::optional<BlockView> live = Heap::view(address))
    return {{live->region, live->sleep}};
  const Pool* own = PoolArena::pool_at(address);
  if (own == nullptr) return std::nullopt;
  std::optional<SleepOfBlock> found;
  own->parent().for_each_pool([&](const Pool& pool) {
    const Block* block = pool.block_around(address);
    if (block != nullptr && block->usable()) found = {&pool.parent().region(), block->sleep};
  });
  return found;
}

std::map<const Region*, RegionUsage> usage_by_region(Heap& heap) {
  std::map<const Region*, RegionUsage> regions;
  heap.for_each_pool([&](const Pool& pool) {
    if (pool.reserved() == 0) return;
    RegionUsage& usage = regions[&pool.parent().region()];
    const bool with_free = graphs_use_free_blocks(heap, pool);
    pool.for_each_block([&](const Block& block) {
      if (!(with_free ? block.usable() : block.active())) return;
      usage.used_bytes += block.size;
      if (block.sleep == Sleep::kAwake && block.slot == kNoSlot && !pool.parent().region().classic)
        usage.ready_bytes += block.size;
    });
  });
  return regions;
}

std::map<const Region*, size_t> sleeping_bytes_by_region(Heap& heap) {
  std::map<const Region*, size_t> regions;
  heap.for_each_pool([&](const Pool& pool) {
    if (pool.sleeping_bytes() > 0) regions[&pool.parent().region()] += pool.sleeping_bytes();
  });
  return regions;
}

}  // namespace ipcrc
