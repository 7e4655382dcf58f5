#include "heap/pool.h"

#include <algorithm>
#include <stdexcept>

#include "memory/range_map.h"

namespace ipcrc {
namespace {

bool is(const Block* block, Block::State state) {
  return block != nullptr && block->state == state;
}

size_t free_size(const Block* block) {
  return is(block, Block::State::kFree) ? block->size : 0;
}

// Relaxed: a pointer to a function publishes no data.
std::atomic<Pool::SplitLimit (*)()> split_limit_source = nullptr;

Pool::SplitLimit split_limit() {
  const auto source = split_limit_source.load(std::memory_order_relaxed);
  return source ? source() : Pool::SplitLimit();
}

// How many free blocks of one list are compared for the best fit.
constexpr size_t kLargeCandidates = 1024, kSmallCandidates = 16;

}  // namespace

void Pool::set_split_limit_source(SplitLimit (*source)()) {
  split_limit_source.store(source, std::memory_order_relaxed);
}

[[gnu::flatten]] Block* Pool::carve(Block* free, size_t size) {
  if (free == nullptr) return nullptr;
  // All that can throw comes before the first change.
  keep_unused_record();
  index_.make_room();
  free_.remove(*free);
  if (free->size > size && !spec_.traits.no_split) free_.insert(split(*free, size));
  free->state = Block::State::kLive;
  index_.insert(*free);
  return free;
}

// Such memory can't merge or move, so a poor fit costs more. These are the stock allocator's rules,
// to which programs are tuned: the best fit, and no small remainder of a large block.
[[gnu::noinline]] Block* Pool::take_classic(size_t size) {
  const bool large = size_class_ == SizeClass::kLarge;
  Block* free = free_.find_best(size, large ? kLargeCandidates : kSmallCandidates);
  const bool whole = large && free && (free->size - size <= kMiB || size >= split_limit().size);
  return carve(free, whole ? free->size : size);
}

[[gnu::noinline]] bool Pool::spares_best_fit(size_t size) const {
  if (!spec_.traits.classic || size_class_ != SizeClass::kLarge) return false;
  const SplitLimit limit = split_limit();
  if (limit.size == SIZE_MAX) return false;
  const Block* best = free_.find_best(size, kLargeCandidates);
  const size_t fit = best ? best->size : fit_for(size);
  return fit >= (size < limit.size ? limit.size : size + limit.most_wasted);
}

size_t Pool::fit_for(size_t size) const {
  return free_size(free_.find_thoroughly(size));
}

[[gnu::flatten]] void Pool::put_back(Block& block) {
  index_.remove(block);
  make_free(block);
}

Block* Pool::take_registrable(size_t size) {
  if (spec_.traits.no_split) return take_thoroughly(size);
  Block* found = nullptr;
  Range range{0, size};
  const auto consider = [&](Block& free) {
    if (found != nullptr) return;
    for_each_overlapping(extents_, free.range(), [&](const auto& extent) {
      const Address start =
          round_up(std::max(free.address, extent->range().start), kRegistrableAlignment);
      if (found == nullptr && start + size <= std::min(free.range().end(), extent->range().end())) {
        found = &free;
        range.start = start;
      }
    });
  };
  if (Block* likely = free_.find(size)) consider(*likely);
  if (found == nullptr) free_.for_each_from(size, consider);
  return found != nullptr ? take_from(*found, range) : nullptr;
}

Block* Pool::take_at(Range range) {
  Block* free = block_around(range.start);
  const bool possible = is(free, Block::State::kFree) && free->range().contains(range);
  return possible ? take_from(*free, range) : nullptr;
}

Block* Pool::take_from(Block& free, Range range) {
  index_.make_room();
  Block& block = cut_out(free, range);
  block.state = Block::State::kLive;
  index_.insert(block);
  return &block;
}

// Takes `range` out of a free or dormant block, as a block of its own.
Block& Pool::cut_out(Block& free, Range range) {
  const bool listed = free.state == Block::State::kFree;
  Block* block = &free;
  keep_unused_record();
  if (listed) free_.remove(free);
  if (range.start > free.address) {
    block = &split(free, range.start - free.address);
    if (listed) free_.insert(free);
    keep_unused_record();
  }
  if (block->size > range.size) {
    Block& rest = split(*block, range.size);
    if (listed) free_.insert(rest);
  }
  return *block;
}

Block* Pool::block_around(Address address) const {
  const PoolArena* arena = PoolArena::containing(address);
  const auto tiling = arena ? arenas_.find(arena->range().start) : arenas_.end();
  if (tiling == arenas_.end()) return nullptr;
  Block* block = tiling->second.first;
  while (block->range().end() <= address) block = block->after;
  return block;
}

Block* Pool::find_around(Address address) const {
  if (Block* block = find(address)) return block;
  // There may be millions of small blocks, but one can start at only so many addresses.
  if (size_class_ == SizeClass::kSmall && !spec_.traits.no_split) {
    const Address last = address / kBlockAlignment * kBlockAlignment;
    for (size_t back = 0; size_class_of(back) == SizeClass::kSmall; back += kBlockAlignment) {
      if (Block* block = find(last - back)) return block->range().end() > address ? block : nullptr;
    }
    return nullptr;
  }
  Block* block = block_around(address);
  return block != nullptr && block->in_use() ? block : nullptr;
}

std::vector<Pool::Site> Pool::sites(Driver& driver, size_t size) {
  std::vector<Site> sites;
  for (const auto& [address, hole] : holes_) {
    const size_t missing = size - free_size(hole->before);
    // Filling a hole joins it to the free block after it, too.
    if (missing <= hole->size + free_size(hole->after)) {
      sites.push_back({hole, std::min(missing, hole->size)});
    }
  }
  if (sites.empty()) {
    if (Block* hole = add_arena(driver, size)) sites.push_back({hole, size});
  }
  return sites;
}

Block* Pool::find_hole(Driver& driver, size_t size) {
  for (const auto& [address, hole] : holes_) {
    if (hole->size >= size) return hole;
  }
  return add_arena(driver, size);
}

Block* Pool::add_arena(Driver& driver, size_t size) {
  // Free blocks can't merge across arenas, so few is better. But a program may have thousands of
  // pools, and every holder reserves as much again: start small, and grow fast.
  size_t wanted = std::max(4 * size, size_class_ == SizeClass::kSmall ? kGiB : 16 * kGiB);
  wanted = std::min(std::max(wanted, 4 * arena_size_), std::max(size, 1024 * kGiB));
  auto reservation = Arena::reserve(driver, wanted);
  if (!reservation) reservation = Arena::reserve(driver, size);
  if (!reservation) return nullptr;
  Block& hole = add_tiling(
      std::make_shared<PoolArena>(std::move(reservation), *this, spec_.traits.transfers));
  arena_size_ = hole.size;
  make_hole(hole);
  return &hole;
}

// Returns its one block, whose state the caller sets.
Block& Pool::add_tiling(std::shared_ptr<PoolArena> arena) {
  keep_unused_record();
  const Range range = arena->range();
  arenas_.emplace(range.start, Tiling{std::move(arena), unused_records_});
  Block& block = *std::exchange(unused_records_, unused_records_->next);
  block.address = range.start;
  block.size = range.size;
  block.before = block.after = nullptr;
  block.sleep = Sleep::kAwake;
  return block;
}

void Pool::remove_tiling(Block& whole) {
  arenas_.erase(whole.address);
  whole.next = std::exchange(unused_records_, &whole);
}

Block* Pool::add_extent(Block& hole, std::shared_ptr<Extent> extent) {
  Block& block = start_arrival(hole, extent->range());
  Block* rest = is(block.after, Block::State::kHole) ? block.after : nullptr;
  finish_arrival(block, std::move(extent));
  return rest;
}

Block& Pool::cut_from_gap(Gaps& gaps, Block& gap, Range range) {
  Block* block = &gap;
  if (range.start > gap.address) {
    keep_unused_record();
    block = &split(gap, range.start - gap.address);
  } else {
    gaps.erase(gap.address);
  }
  if (block->size > range.size) {
    keep_unused_record();
    gaps[range.end()] = &split(*block, range.size);
  }
  block->state = Block::State::kInTransit;
  return *block;
}

void Pool::finish_arrival(Block& block, std::shared_ptr<Extent> extent) {
  if (!extent) return make_hole(block);
  reserved_ += block.size;
  if (extent->asleep) sleeping_bytes_ += block.size;
  extents_.emplace(block.address, std::move(extent));
  make_free(block);
}

void Pool::add_classic(std::shared_ptr<Extent> extent) {
  Block& block = add_tiling(std::make_shared<PoolArena>(extent->range(), *this, false));
  finish_arrival(block, std::move(extent));
}

bool Pool::give_up_hole(Range range) {
  const auto after = holes_.upper_bound(range.start);
  Block* hole = after == holes_.begin() ? nullptr : std::prev(after)->second;
  if (hole == nullptr || !hole->range().contains(range)) return false;
  make_elsewhere(cut_from_gap(holes_, *hole, range));
  return true;
}

Block& Pool::take_over(Range range) {
  PoolArena& arena = *PoolArena::containing(range.start);
  if (!arenas_.contains(arena.range().start)) {
    make_gap(elsewhere_, Block::State::kElsewhere, add_tiling(arena.shared_from_this()));
  }
  Block& gap = *std::prev(elsewhere_.upper_bound(range.start))->second;
  Block& block = cut_from_gap(elsewhere_, gap, range);
  arena.set_pool(range, *this);
  return block;
}

bool Pool::empty() const {
  return std::ranges::all_of(arenas_, [](const auto& entry) {
    return is(entry.second.first, Block::State::kHole) && entry.second.first->after == nullptr;
  });
}

int Pool::neighbours(Range range) const {
  const Range arena = Arena::containing(range.start)->range();
  const auto mapped = [&](Address address) {
    const auto entry = first_reaching(extents_, address);
    return arena.contains({address, 1}) && entry != extents_.end() && entry->first <= address;
  };
  return mapped(range.start - 1) + mapped(range.end());
}

void Pool::list_free_extents(std::vector<FreeExtent>& free) const {
  free_.for_each_from(kMiB, [&](Block& block) { list_extents_in(block, free); });
}

void Pool::list_extents_in(Block& block, std::vector<FreeExtent>& free) const {
  auto entry = extents_.lower_bound(block.address);
  for (; entry != extents_.end() && block.range().contains(entry->second->range()); ++entry) {
    free.push_back({&block, entry->second.get()});
  }
}

Pool::Departure Pool::start_departure(const FreeExtent& free) {
  const Range range = free.extent->range();
  // Earlier departures may have cut the block up.
  Block* around = free.block;
  while (!around->range().contains(range)) around = around->after;
  Block& block = cut_out(*around, range);
  block.state = Block::State::kInTransit;
  reserved_ -= range.size;
  if (free.extent->asleep) sleeping_bytes_ -= range.size;
  return {&block, std::move(extents_.extract(range.start).mapped())};
}

void Pool::finish_departure(Departure departure) {
  departure.extent.reset();
  departure.block->pool->make_hole(*departure.block);
}

// Cuts `block` down to `size`, and returns the rest in the same state. Needs an unused record.
Block& Pool::split(Block& block, size_t size) {
  Block& rest = *std::exchange(unused_records_, unused_records_->next);
  rest.address = block.address + size;
  rest.size = block.size - size;
  rest.state = block.state;
  rest.sleep = block.sleep;
  rest.before = &block;
  rest.after = block.after;
  if (rest.after != nullptr) rest.after->before = &rest;
  block.after = &rest;
  block.size = size;
  return rest;
}

void Pool::absorb_next(Block& block) {
  Block& next = *block.after;
  block.size += next.size;
  block.after = next.after;
  if (block.after != nullptr) block.after->before = &block;
  next.next = std::exchange(unused_records_, &next);
}

void Pool::make_free(Block& block) {
  if (block.sleep != Sleep::kAwake) [[unlikely]] {
    return make_dormant(block);
  }
  Block* merged = &block;
  block.state = Block::State::kFree;
  if (is(block.after, Block::State::kFree)) {
    free_.remove(*block.after);
    absorb_next(block);
  }
  if (is(block.before, Block::State::kFree)) {
    merged = block.before;
    free_.remove(*merged);
    absorb_next(*merged);
  }
  free_.insert(*merged);
}

void Pool::make_gap(Gaps& gaps, Block::State state, Block& block) {
  block.state = state;
  block.sleep = Sleep::kAwake;
  if (is(block.after, state)) {
    gaps.erase(block.after->address);
    absorb_next(block);
  }
  if (is(block.before, state)) {
    absorb_next(*block.before);
  } else {
    gaps[block.address] = &block;
  }
}

void Pool::make_elsewhere(Block& block) {
  const Tiling& tiling = arenas_.at(Arena::containing(block.address)->range().start);
  make_gap(elsewhere_, Block::State::kElsewhere, block);
  // A pool forgets another's arena with the last part of it.
  Block& first = *tiling.first;
  if (first.after != nullptr || &tiling.arena->first_pool() == this) return;
  elsewhere_.erase(first.address);
  remove_tiling(first);
}

[[gnu::noinline]] void Pool::make_dormant(Block& block) {
  block.state = Block::State::kDormant;
  if (block.sleep == Sleep::kKept) block.sleep = Sleep::kLost;
  const auto is_alike = [&](const Block* other) {
    return is(other, Block::State::kDormant) && other->sleep == block.sleep;
  };
  if (is_alike(block.after)) absorb_next(block);
  if (is_alike(block.before)) absorb_next(*block.before);
}

[[gnu::noinline]] void Pool::add_unused_record() {
  unused_records_ = &records_.emplace_back();
  unused_records_->pool = this;
}

void Pool::validate() const {
  const auto require = [](bool condition, const char* rule) {
    if (!condition) throw std::logic_error(std::string("the heap breaks a rule: ") + rule);
  };
  size_t holes = 0, mapped = 0, largest = 0, sleeping = 0;
  for (const auto& [start, extent] : extents_)
    sleeping += extent->asleep ? extent->range().size : 0;
  require(sleeping == sleeping_bytes_, "the sleeping size is exact");
  for_each_block([&](const Block& block) {
    require(block.size > 0 && block.size % kBlockAlignment == 0, "sizes are aligned");
    const Range arena = Arena::containing(block.address)->range();
    require((block.before ? block.before->range().end() : arena.start) == block.address &&
                (block.after ? block.after->address : arena.end()) == block.range().end(),
            "blocks tile their arena");
    require(block.state != Block::State::kDropped || !block.is_done(),
            "a dropped block waits for something");
    require(block.in_use() == (find(block.address) == &block), "the index has the blocks in use");

    require(block.sleep != Sleep::kAwake || !is_on_sleeping_extent(block),
            "a block on a sleeping extent is asleep");
    require(block.state !=
                (block.sleep == Sleep::kAwake ? Block::State::kDormant : Block::State::kFree),
            "a free block is dormant exactly while it is asleep");

    size_t covered = 0;
    for_each_overlapping(extents_, block.range(), [&](const auto& extent) {
      covered += std::min(extent->range().end(), block.range().end()) -
                 std::max(extent->range().start, block.address);
    });
    require(covered == (block.usable() ? block.size : 0),
            "extents lie under exactly the usable blocks");

    if (block.state == Block::State::kHole) {
      const auto entry = holes_.find(block.address);
      require(entry != holes_.end() && entry->second == &block, "holes are listed");
      require(!is(block.after, Block::State::kHole), "holes merge");
      ++holes;
    }
    require(block.state == Block::State::kElsewhere || PoolArena::pool_at(block.address) == this,
            "an address leads to the pool that has it");
    mapped += covered;
    if (block.state == Block::State::kFree) {
      require(!is(block.after, Block::State::kFree), "free blocks merge");
      require(free_.find_thoroughly(block.size) != nullptr, "free blocks can be found");
      largest = std::max(largest, block.size);
    }
  });
  require(holes == holes_.size(), "only holes are listed as holes");
  require(mapped == reserved_, "the reserved size is exact");
  require(largest == free_.largest(), "only free blocks are listed as free");
}

}  // namespace ipcrc
