#include "heap/growth.h"

#include <algorithm>

namespace ipcrc {
namespace {

size_t size_of(const Pool::FreeExtent& free) {
  return free.extent->range().size;
}

// The stock allocator's sizes. Programs that register a MemPool's segments are tuned to them.
size_t fixed_segment_size(size_t size) {
  if (size_class_of(size) == SizeClass::kSmall) return 2 * kMiB;
  return size < 10 * kMiB ? 20 * kMiB : size;
}

}  // namespace

bool Growth::grow(Pool& pool, size_t size, Allowance& allowance, const Stack& stack) {
  Supply& supply = parts_.supply;
  if (size > supply.limit()) return false;
  if (pool.traits().fixed) return grow_fixed(pool, size, stack);

  unmap_vacated();
  // A small pool would pin a large extent with a few blocks.
  const bool moving = allowance.moves > 0 && pool.size_class() == SizeClass::kLarge;
  const std::vector<Pool::FreeExtent> free = moving ? movable() : std::vector<Pool::FreeExtent>();
  std::optional<Plan> best;
  for (const Pool::Site site : pool.sites(supply.driver(), size)) {
    Plan plan = plan_for(site, free, allowance.moves);
    const auto cost = [](const Plan& of) { return std::pair(of.fresh, of.moves.size()); };
    if (!best || cost(plan) < cost(*best)) best = std::move(plan);
  }
  if (!best) return false;
  if (best->fresh > 0 && !(allowance.may_create && supply.allows(best->fresh))) {
    allowance.missing = best->fresh;
    return false;
  }
  if (!carry_out(pool, *best, stack)) return false;
  allowance.moves -= best->moves.size();
  return true;
}

// From the smallest up.
std::vector<Pool::FreeExtent> Growth::movable() const {
  std::vector<Pool::FreeExtent> free;
  for (Pool* pool : ordinary_) pool->list_free_extents(free);
  std::erase_if(free, [](const auto& one) { return one.extent->exported; });
  std::ranges::stable_sort(free, {}, size_of);
  return free;
}

// Makes up the shortfall in as few moves as it can, and leaves the rest to new memory.
Growth::Plan Growth::plan_for(Pool::Site site, std::vector<Pool::FreeExtent> movable,
                              size_t most_moves) {
  // The site counts on the free blocks beside it.
  std::erase_if(movable, [&](const auto& free) {
    return free.block == site.hole->before || free.block == site.hole->after;
  });
  Plan plan{site.hole, {}, site.shortfall};
  size_t room = site.hole->size;
  while (plan.fresh > 0 && plan.moves.size() < most_moves) {
    while (!movable.empty() && size_of(movable.back()) > room) movable.pop_back();
    if (movable.empty()) break;
    auto chosen = std::ranges::lower_bound(movable, plan.fresh, {}, size_of);
    if (chosen == movable.end()) --chosen;
    plan.fresh -= std::min(plan.fresh, size_of(*chosen));
    room -= size_of(*chosen);
    plan.moves.push_back(*chosen);
    movable.erase(chosen);
  }
  return plan;
}

bool Growth::carry_out(Pool& pool, const Plan& plan, const Stack& stack) {
  // Every call that can fail comes first, so that a request that fails leaves nothing behind.
  std::vector<std::shared_ptr<Extent>> arriving;
  const Address end = plan.hole->range().end();
  Address next = plan.hole->address;
  for (const Pool::FreeExtent& free : plan.moves) {
    next = arriving.emplace_back(free.extent->mapped_again_at(next))->range().end();
  }
  for (const Address enough = next + plan.fresh; next < enough;) {
    auto extent = parts_.supply.make({next, end - next}, enough - next, pool.reserved());
    if (!extent) return false;
    next = arriving.emplace_back(std::move(extent))->range().end();
  }
  Fence fence;
  if (!plan.moves.empty()) {
    StreamSet own;
    own.add(stream_);
    fence.add(parts_.marks, own);
  }

  for (const Pool::FreeExtent& free : plan.moves) vacated_.add(take_out(free), fence);
  Block* rest = plan.hole;
  for (const auto& extent : arriving) {
    rest = pool.add_extent(*rest, extent);
    count_arrival(pool, extent->range(), stack);
  }
  return true;
}

bool Growth::grow_fixed(Pool& pool, size_t size, const Stack& stack) {
  Supply& supply = parts_.supply;
  // A hole on either side keeps it from merging with its neighbours.
  const size_t gap = supply.granularity();
  for (const size_t wanted : {fixed_segment_size(size), size}) {
    const size_t extent_size = round_up(wanted, gap);
    if (!supply.allows(extent_size)) continue;
    Block* hole = pool.find_hole(supply.driver(), extent_size + 2 * gap);
    const auto extent = hole ? supply.make_exactly({hole->address + gap, extent_size}) : nullptr;
    if (!extent) continue;
    pool.add_extent(*hole, extent);
    count_arrival(pool, extent->range(), stack);
    return true;
  }
  return false;
}

void Growth::give_up_idle(Allowance& allowance) {
  unmap_vacated();
  std::vector<Pool::FreeExtent> free = movable();
  std::vector<Pool::Departure> departures;
  while (allowance.missing > 0 && allowance.moves > 0 && !free.empty()) {
    auto chosen = std::ranges::lower_bound(free, allowance.missing, {}, size_of);
    if (chosen == free.end()) --chosen;
    allowance.missing -= std::min(allowance.missing, size_of(*chosen));
    --allowance.moves;
    departures.push_back(take_out(*chosen));
    free.erase(chosen);
  }
  for (Pool::Departure& departure : departures) Pool::finish_departure(std::move(departure));
}

void Growth::unmap_vacated() {
  vacated_.resume_after_capture();
  vacated_.take_passed(
      [](Pool::Departure departure) { Pool::finish_departure(std::move(departure)); });
}

Pool::Departure Growth::take_out(const Pool::FreeExtent& free) {
  using Action = TraceEvent::Action;
  Pool& pool = *free.block->pool;
  const Range range = free.extent->range();
  Pool::Departure departure = pool.start_departure(free);
  tally_.lower(Gauge::kExtents, pool.size_class(), 1);
  tally_.lower(Gauge::kReservedBytes, pool.size_class(), range.size);
  parts_.statistics.count_private(pool.id(), pool.size_class(), -static_cast<int64_t>(range.size));
  parts_.journal.record({pool.traits().fixed ? Action::kSegmentFree : Action::kUnmap, range,
                         stream_, pool.id(), nullptr});
  return departure;
}

void Growth::put_back(Pool::Departure departure) {
  Pool& pool = *departure.block->pool;
  const Range range = departure.extent->range();
  pool.cancel_departure(std::move(departure));
  count_arrival(pool, range, nullptr);
}

void Growth::count_arrival(const Pool& pool, Range range, const Stack& stack) {
  using Action = TraceEvent::Action;
  bool over = tally_.raise(Gauge::kExtents, pool.size_class(), 1);
  over |= tally_.raise(Gauge::kReservedBytes, pool.size_class(), range.size);
  if (over) parts_.statistics.settle(tally_);
  parts_.statistics.count_private(pool.id(), pool.size_class(), static_cast<int64_t>(range.size));
  parts_.journal.record({pool.traits().fixed ? Action::kSegmentAllocate : Action::kMap, range,
                         stream_, pool.id(), stack});
}

}  // namespace ipcrc
