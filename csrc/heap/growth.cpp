#include "heap/growth.h"

#include <algorithm>

namespace ipcrc {
namespace {

size_t size_of(const Pool::FreeExtent& free) {
  return free.extent->range().size;
}

}  // namespace

Growth::Growth(HeapParts parts, Stream stream, Tally& tally, std::span<Pool* const> ordinary)
    : parts_(parts),
      stream_(stream),
      tally_(tally),
      ordinary_(ordinary),
      moves_left_(parts.supply.policy().most_moves) {}

bool Growth::grow(Pool& pool, size_t size, bool may_move, const Stack& stack) {
  Supply& supply = parts_.supply;
  if (size > supply.limit()) return false;

  std::vector<Pool::FreeExtent> free;
  // No extent moves into a graph's pool, which would never give it back, or into a small pool,
  // where a few blocks would keep it in use. Foreign graphs are the exception: the stock allocator
  // serves them from the stream's cache, so such a program may not fit otherwise.
  const bool takes_cache = pool.id() == kDefaultPool || pool.id() == kForeignGraphs;
  if (may_move && takes_cache && pool.size_class() == SizeClass::kLarge) {
    earn_moves();
    if (moves_left_ > 0) free = movable();
  }
  std::optional<Plan> best;
  for (const Pool::Site site : pool.sites(supply.driver(), size)) {
    Plan plan = plan_for(site, free);
    const auto cost = [](const Plan& of) { return std::pair(of.fresh, of.moves.size()); };
    if (!best || cost(plan) < cost(*best)) best = std::move(plan);
  }
  return best && (best->fresh == 0 || supply.may_have(best->fresh)) &&
         carry_out(pool, *best, size, stack);
}

// How much the pool has grown since the stream last freed a block of its size class.
size_t Growth::load_of(const Pool& pool) {
  if (pool.id() != kDefaultPool) return 0;
  Load& load = loads_[static_cast<size_t>(pool.size_class())];
  const size_t frees = tally_.frees(pool.size_class());
  if (frees != load.frees || pool.reserved() < load.reserved) load = {frees, pool.reserved()};
  return pool.reserved() - load.reserved;
}

void Growth::earn_moves() {
  const ExtentPolicy& policy = parts_.supply.policy();
  const size_t earned = (tally_.allocations() - earned_at_) / policy.allocations_per_move;
  earned_at_ += earned * policy.allocations_per_move;
  moves_left_ = std::min({moves_left_ + earned, policy.most_moves,
                          policy.most_vacated - std::min(vacated_.size(), policy.most_vacated)});
}

// The extents that may move: those of the largest free block first, from its end back. Picking them
// by size would cut holes into many blocks, and each stretch between two holes later wastes a tail
// that is too short for the next request.
std::vector<Pool::FreeExtent> Growth::movable() const {
  std::vector<Pool::FreeExtent> free;
  for (Pool* pool : ordinary_) {
    // A foreign graph may use a small block without our knowing. The stock allocator never reuses
    // that memory for a large block, so we do only on the default stream, which can't be captured.
    if (pool->size_class() != SizeClass::kSmall || stream_.handle == nullptr) {
      pool->list_free_extents(free);
    }
  }
  std::erase_if(free, [](const auto& one) { return one.extent->exported; });
  std::ranges::sort(free, std::greater(), [](const Pool::FreeExtent& one) {
    return std::pair(one.block->size, one.extent->range().start);
  });
  return free;
}

// Makes up the shortfall by moves, and leaves the rest to new memory.
Growth::Plan Growth::plan_for(Pool::Site site, std::span<const Pool::FreeExtent> movable) const {
  Plan plan{site.hole, {}, site.shortfall};
  size_t room = site.hole->size;
  for (const Pool::FreeExtent& free : movable) {
    if (plan.fresh == 0 || plan.moves.size() == moves_left_) break;
    // The free blocks beside the hole are already part of the planned block.
    if (free.block == site.hole->before || free.block == site.hole->after) continue;
    if (size_of(free) > room) continue;
    plan.fresh -= std::min(plan.fresh, size_of(free));
    room -= size_of(free);
    plan.moves.push_back(free);
  }
  return plan;
}

bool Growth::carry_out(Pool& pool, const Plan& plan, size_t size, const Stack& stack) {
  // Every call that can fail comes first, so that a request that fails leaves nothing behind.
  std::vector<std::shared_ptr<Extent>> arriving;
  const Address end = plan.hole->range().end();
  Address next = plan.hole->address;
  for (const Pool::FreeExtent& free : plan.moves) {
    const Range range{next, size_of(free)};
    arriving.push_back(std::make_shared<Extent>(range, free.extent->backing()));
    next = range.end();
  }
  const size_t generous = parts_.supply.generous_size(pool.reserved(), load_of(pool));
  for (const Address enough = next + plan.fresh; next < enough;) {
    auto extent = parts_.supply.make({next, end - next}, enough - next, size, generous);
    if (!extent) return false;
    next = arriving.emplace_back(std::move(extent))->range().end();
  }

  for (const Pool::FreeExtent& free : plan.moves) {
    vacated_.emplace_back(take_out(free, stack)).moved = true;
    --moves_left_;
  }
  Block* rest = plan.hole;
  for (const auto& extent : arriving) {
    rest = pool.add_extent(*rest, extent);
    note_mapped(pool, extent->range(), stack);
  }
  for (size_t n = 0; pool.traits().transfers && n < plan.moves.size(); ++n) {
    const Range range = arriving[n]->range();
    PoolArena::containing(range.start)->inherit_graph_uses(range, plan.moves[n].extent->range());
  }
  return true;
}

bool Growth::grow_by_one_extent(Pool& pool, size_t size, const Stack& stack, StreamMutex& lock) {
  Supply& supply = parts_.supply;
  const bool fixed = pool.traits().fixed;
  // A hole on either side keeps a fixed segment from merging with its neighbours.
  const size_t gap = fixed ? std::max(supply.granularity(), kHugePage) : 0;
  // What is left over must hold whole blocks, or it would be of no use to more such requests.
  const size_t generous =
      fixed ? supply.segment_size(pool.reserved(), size)
            : std::max(size, supply.generous_size(pool.reserved(), load_of(pool)) / size * size);
  for (const size_t wanted : {generous, std::max(size, kHugePage)}) {
    const size_t extent_size = round_up(wanted, supply.granularity());
    if (!supply.allows(extent_size)) continue;
    if (pool.traits().classic) {
      if (grow_classic(pool, extent_size, stack)) return true;
      continue;
    }
    Block* hole = pool.find_hole(supply.driver(), extent_size + 2 * gap);
    if (hole == nullptr) continue;
    const Range range{fixed ? round_up(hole->address + 1, gap) : hole->address, extent_size};
    Block& block = pool.start_arrival(*hole, range);
    std::shared_ptr<Extent> extent;
    std::exception_ptr failure;
    lock.unlock();
    try {
      extent = supply.make_exactly(range);
    } catch (...) {
      failure = std::current_exception();
    }
    lock.lock();
    pool.finish_arrival(block, extent);
    if (failure) std::rethrow_exception(failure);
    if (!extent) continue;
    note_mapped(pool, range, stack);
    return true;
  }
  return false;
}

// Under the lock, since an empty private pool could otherwise be erased meanwhile.
bool Growth::grow_classic(Pool& pool, size_t size, const Stack& stack) {
  const std::shared_ptr<Extent> extent = parts_.supply.make_classic(size);
  if (!extent) return false;
  pool.add_classic(extent);
  count_arrival(pool, extent->range(), stack);
  return true;
}

void Growth::take_vacated(std::vector<Pool::Departure>& departures) {
  std::ranges::move(vacated_, std::back_inserter(departures));
  vacated_.clear();
}

Pool::Departure Growth::take_out(const Pool::FreeExtent& free, const Stack& stack) {
  Pool& pool = *free.block->pool;
  const Range range = free.extent->range();
  Pool::Departure departure = pool.start_departure(free);
  count_segments(pool, pool.neighbours(range) - 1);
  if (!departure.extent->asleep) count_backing(pool, range, false, stack);
  return departure;
}

void Growth::put_back(Pool::Departure departure) {
  if (departure.moved) return vacated_.push_back(std::move(departure));
  Pool& pool = *departure.block->pool;
  const Range range = departure.extent->range();
  pool.finish_arrival(*departure.block, departure.extent);
  count_segments(pool, 1 - pool.neighbours(range));
  if (!departure.extent->asleep) count_backing(pool, range, true, nullptr);
}

void Growth::take_over(Pool& pool, Range range, std::shared_ptr<Extent> extent,
                       const Stack& stack) {
  pool.finish_arrival(pool.take_over(range), extent);
  if (extent) count_arrival(pool, range, stack);
}

// Queued work may still use a moved extent through its old addresses.
void Growth::note_mapped(const Pool& pool, Range range, const Stack& stack) {
  if (pool.traits().transfers) {
    PoolArena::containing(range.start)->set_last_use(range, parts_.progress->now());
  }
  count_arrival(pool, range, stack);
}

void Growth::count_segments(const Pool& pool, int change) {
  if (change < 0) tally_.lower(Gauge::kSegments, pool.size_class(), 1);
  if (change > 0 && tally_.raise(Gauge::kSegments, pool.size_class(), 1)) {
    parts_.statistics.settle(tally_);
  }
}

void Growth::count_arrival(const Pool& pool, Range range, const Stack& stack) {
  count_segments(pool, 1 - pool.neighbours(range));
  count_backing(pool, range, true, stack);
}

void Growth::count_backing(const Pool& pool, Range range, bool gained, const Stack& stack) {
  using enum TraceEvent::Action;
  if (gained) {
    bool over = tally_.raise(Gauge::kExtents, pool.size_class(), 1);
    over |= tally_.raise(Gauge::kReservedBytes, pool.size_class(), range.size);
    if (over) parts_.statistics.settle(tally_);
  } else {
    tally_.lower(Gauge::kExtents, pool.size_class(), 1);
    tally_.lower(Gauge::kReservedBytes, pool.size_class(), range.size);
  }
  const auto size = static_cast<int64_t>(range.size);
  parts_.statistics.count_private(pool.id(), pool.size_class(), gained ? size : -size);
  const TraceEvent::Action action =
      pool.traits().fixed ? (gained ? kSegmentAllocate : kSegmentFree) : (gained ? kMap : kUnmap);
  parts_.journal.record({action, range, stream_, pool.id(), stack});
}

}  // namespace ipcrc
