#include "heap/stream_pools.h"

#include <algorithm>

#include "memory/range_map.h"

namespace ipcrc {
namespace {

// For StreamPools::check().
constexpr size_t kWeightOfABlock = 1;
constexpr size_t kWeightOfAnExtent = 1024;
constexpr size_t kWeightOfARecord = 64;

[[gnu::noinline]] Block::Extras& extras_of(Block& block) {
  if (!block.extras) block.extras = std::make_unique<Block::Extras>();
  return *block.extras;
}

[[gnu::noinline]] void put_back_spare(Pool& pool, Block& block) {
  pool.put_back(block);
}

}  // namespace

StreamPools::StreamPools(Heap& heap, HeapParts parts, Stream stream, const Region& region)
    : heap_(heap),
      parts_(parts),
      stream_(stream),
      region_(region),
      default_pools_{&make_pool({}, SizeClass::kSmall), &make_pool({}, SizeClass::kLarge),
                     &make_pool({}, SizeClass::kMedium)},
      largest_medium_(stream.handle == kNoStream || default_pools_[0]->traits().fixed
                          ? 0
                          : parts.supply.policy().largest_medium),
      waiting_(parts.fences),
      captured_frees_(stream, parts.captures),
      recent_frees_(parts.progress),
      growth_(parts, stream, tally_, default_pools_) {
  parts.statistics.enroll(tally_);
}

Pool& StreamPools::pool_for(const PoolSpec& spec, SizeClass size_class) {
  if (spec.id == kDefaultPool) return *default_pools_[static_cast<size_t>(size_class)];
  return make_pool(spec, size_class);
}

[[gnu::noinline]] Pool& StreamPools::make_pool(const PoolSpec& spec, SizeClass size_class) {
  PoolSpec own = spec;
  own.traits.classic = region_.classic && stream_.driver->classic() != nullptr;
  own.traits.fixed |= own.traits.classic || parts_.supply.policy().fixed;
  // A foreign graph may use a small block of the cache without our knowing.
  own.traits.transfers =
      parts_.progress != nullptr && !own.traits.fixed && stream_.handle != kNoStream &&
      (spec.id == kDefaultPool ? size_class != SizeClass::kSmall : spec.id != kForeignGraphs);
  return pools_.try_emplace({spec.id, size_class}, *this, own, size_class).first->second;
}

Address StreamPools::allocate(const Request& request) {
  const size_t size = round_up(request.bytes, kBlockAlignment);
  std::lock_guard lock(mutex_);
  if (waiting_.needs_polling()) finish_waiting_locked();
  SizeClass size_class = size_class_of(size);
  if (size_class == SizeClass::kLarge) recent_frees_.note_allocation();
  if (is_medium(request.pool, size)) [[unlikely]] {
    if (pool_for({}, SizeClass::kMedium).has_quick_fit(size)) {
      size_class = SizeClass::kMedium;
    } else if (medium_may_grow(size)) {
      return 0;
    }
  }
  return hand_out(pool_for(request.pool, size_class).take(size), request);
}

bool StreamPools::medium_may_grow(size_t size) const {
  const ExtentPolicy& policy = parts_.supply.policy();
  const size_t large = default_pools_[static_cast<size_t>(SizeClass::kLarge)]->reserved();
  const size_t medium = default_pools_[static_cast<size_t>(SizeClass::kMedium)]->reserved();
  return large > policy.medium_pool &&
         medium + size <= std::max(policy.medium_pool, large / policy.medium_divisor);
}

SizeClass StreamPools::size_class_for(const Request& request) {
  std::lock_guard lock(mutex_);
  return size_class_locked(request, round_up(request.bytes, kBlockAlignment));
}

SizeClass StreamPools::size_class_locked(const Request& request, size_t size) {
  const bool medium = request.placement == Placement::kAnywhere && is_medium(request.pool, size) &&
                      (medium_may_grow(size) || pool_for({}, SizeClass::kMedium).fit_for(size) > 0);
  return medium ? SizeClass::kMedium : size_class_of(size);
}

Address StreamPools::allocate_slowly(const Request& request, Effort effort) {
  const bool registrable = request.placement == Placement::kRegistrable;
  const size_t size =
      round_up(request.bytes, registrable ? kRegistrableAlignment : kBlockAlignment);
  std::lock_guard lock(mutex_);
  if (effort != Effort::kSearchOnly) {
    finish_waiting_locked();
    for (Block* reusable : captured_frees_.take_reusable()) end_wait(*reusable);
  }
  if (size_class_of(size) == SizeClass::kLarge) recent_frees_.note_allocation();
  Pool& pool = pool_for(request.pool, size_class_locked(request, size));
  const auto take = [&] {
    return registrable ? pool.take_registrable(size) : pool.take_thoroughly(size);
  };
  const bool too_large = pool.spares_best_fit(size) || (request.largest_split != SIZE_MAX &&
                                                        pool.fit_for(size) > request.largest_split);
  Block* block = too_large ? nullptr : take();
  if (block == nullptr && effort >= Effort::kGrow) {
    const bool grown = registrable || pool.traits().fixed
                           ? growth_.grow_by_one_extent(pool, size, request.stack, mutex_)
                           : growth_.grow(pool, size, effort == Effort::kMoveOrGrow, request.stack);
    check(pool, kWeightOfAnExtent);
    if (grown) block = take();
    if (!grown && pool.size_class() == SizeClass::kMedium) {
      block = pool_for({}, SizeClass::kLarge).take_thoroughly(size);
    }
  }
  return hand_out(block, request);
}

Address StreamPools::allocate_at(Pool& pool, Range range, const Request& request) {
  std::lock_guard lock(mutex_);
  finish_waiting_locked();
  return hand_out(pool.take_at(range), request);
}

Address StreamPools::hand_out(Block* block, const Request& request) {
  if (block == nullptr) return 0;
  block->requested = request.bytes;
  block->capture_changes = parts_.captures.changes();
  if (request.pool.id == kForeignGraphs) [[unlikely]] {
    note_foreign_capture(*block);
  }
  const SizeClass size_class = block->pool->size_class();
  if (tally_.raise_for_block(size_class, block->size, request.bytes)) [[unlikely]] {
    parts_.statistics.settle(tally_);
  }
  if (parts_.journal.enabled()) {
    if (request.stack) extras_of(*block).stack = request.stack;
    record(TraceEvent::Action::kAllocate, *block);
  }
  check(*block->pool, kWeightOfABlock);
  return block->address;
}

// Validating takes time in proportion to the pool, so a checked build does it as often as adds a
// constant factor: after every extent of a small pool, and more rarely for a large one.
void StreamPools::check(const Pool& pool, size_t weight) {
  if constexpr (!kChecked) return;
  if ((unchecked_ += weight) < kWeightOfARecord * pool.records()) return;
  unchecked_ = 0;
  try {
    pool.validate();
  } catch (const std::logic_error& error) {
    fail_check(error.what());
  }
}

[[gnu::noinline]] void StreamPools::note_foreign_capture(const Block& block) {
  const Streams::CaptureId capture = stream_.driver->streams()->capture_of(stream_.handle);
  for_each_overlapping(block.pool->extents(), block.range(), [&](const auto& extent) {
    if (std::ranges::count(extent->foreign_captures, capture) > 0) return;
    std::erase_if(extent->foreign_captures,
                  [this](auto earlier) { return !parts_.captures.is_alive(earlier); });
    extent->foreign_captures.push_back(capture);
  });
}

Freed StreamPools::free(Pool& pool, Address address, const Stack& stack) {
  if (pool.traits().transfers) parts_.progress->note_thread(*stream_.driver);
  std::unique_lock lock(mutex_);
  Block* block = pool.find(address);
  if (block == nullptr || block->state == Block::State::kDropped) return {};
  Freed freed{block->size, block->slot, block->withheld};
  if (block->state == Block::State::kSpare) [[unlikely]] {
    put_back_spare(pool, *block);
    return freed;
  }
  block->state = Block::State::kDropped;
  if (parts_.journal.enabled()) {
    if (stack) extras_of(*block).freed_at = stack;
    record(TraceEvent::Action::kFreeRequested, *block);
  }
  if (freed.slot == kNoSlot) count_unallocated(*block);
  const bool listed = pool.traits().transfers && list_free(*block);
  if (block->extras && !block->extras->other_streams.empty()) {
    drop_slowly(*block, lock);
    freed.awaits_streams = waiting_.needs_polling();
  } else if (block->is_done()) {
    recycle(*block, listed);
  }
  return freed;
}

[[gnu::noinline]] void StreamPools::drop_slowly(Block& block, std::unique_lock<StreamMutex>& lock) {
  const StreamSet streams = std::exchange(block.extras->other_streams, {});
  // If recording a fence fails the block waits for ever, which is safe: the device is broken or
  // going away.
  block.awaits_streams = true;
  const PoolId pool = block.pool->id();
  lock.unlock();
  if (auto entry = captured_frees_.locate(block, pool, streams)) {
    lock.lock();
    return captured_frees_.add(std::move(*entry));
  }
  FenceSet fence;
  fence.add(parts_.fences, streams);
  lock.lock();
  waiting_.add(&block, std::move(fence));
  finish_waiting_locked();
}

void StreamPools::end_limbo(Pool& pool, Address address) {
  std::lock_guard lock(mutex_);
  Block& block = *pool.find(address);
  block.slot = kNoSlot;
  count_unallocated(block);
  if (block.is_done()) recycle(block);
}

void StreamPools::make_spare(Pool& pool, Address address) {
  std::lock_guard lock(mutex_);
  Block& block = *pool.find(address);
  block.state = Block::State::kSpare;
  if (parts_.journal.enabled()) record(TraceEvent::Action::kFreeRequested, block);
  count_unallocated(block);
  count_inactive(block);
}

void StreamPools::reuse_spare(Pool& pool, Address address) {
  std::lock_guard lock(mutex_);
  Block& block = *pool.find(address);
  block.state = Block::State::kLive;
  hand_out(&block, {block.requested, stream_.handle, {}, nullptr});
}

void StreamPools::set_withheld(Pool& pool, Address address, bool withheld) {
  std::lock_guard lock(mutex_);
  Block& block = *pool.find(address);
  block.withheld = withheld;
  if (block.state == Block::State::kDropped && block.is_done()) recycle(block);
}

bool StreamPools::reuse_withheld(Pool& pool, Address address) {
  std::lock_guard lock(mutex_);
  Block& block = *pool.find(address);
  if (block.state != Block::State::kDropped || block.awaits_streams) return false;
  count_inactive(block);
  block.state = Block::State::kLive;
  hand_out(&block, {block.requested, stream_.handle, {}, nullptr});
  return true;
}

bool StreamPools::finish_waiting() {
  std::lock_guard lock(mutex_);
  finish_waiting_locked();
  return waiting_.needs_polling();
}

[[gnu::noinline]] void StreamPools::finish_waiting_locked() {
  waiting_.take_passed([this](Block* block) { end_wait(*block); });
}

void StreamPools::end_wait(Block& block) {
  block.awaits_streams = false;
  if (block.is_done()) recycle(block);
}

void StreamPools::resume_after_capture() {
  std::lock_guard lock(mutex_);
  waiting_.resume_after_capture();
  for (const CapturedFrees::Entry& entry : captured_frees_.take_after_capture()) {
    FenceSet fence;
    fence.add(parts_.fences, entry.streams);
    waiting_.add(entry.block, std::move(fence));
  }
}

void StreamPools::count_unallocated(const Block& block) {
  const SizeClass size_class = block.pool->size_class();
  tally_.lower(Gauge::kAllocatedBytes, size_class, block.size);
  tally_.lower(Gauge::kAllocatedBlocks, size_class, 1);
}

void StreamPools::count_inactive(Block& block) {
  const SizeClass size_class = block.pool->size_class();
  tally_.lower(Gauge::kActiveBlocks, size_class, 1);
  tally_.lower(Gauge::kActiveBytes, size_class, block.size);
  tally_.lower(Gauge::kRequestedBytes, size_class, block.requested);
  if (parts_.journal.enabled()) record(TraceEvent::Action::kFreeCompleted, block);
  block.extras.reset();
}

void StreamPools::recycle(Block& block, bool just_listed) {
  if (block.pool->traits().transfers && !just_listed) note_last_use(block);
  count_inactive(block);
  block.pool->put_back(block);
}

// Whether a capture ran while the block was live. A foreign one is not announced, so it counts for
// as long as its graph lives.
bool StreamPools::may_be_captured(const Block& block) const {
  return block.capture_changes != parts_.captures.changes() ||
         parts_.fences.captures().any_under_way() ||
         (parts_.captures.has_seen_foreign() && parts_.captures.foreign_graphs() > 0);
}

// Also for a block that waits for other streams or processes: those may be done before the launch.
[[gnu::noinline]] bool StreamPools::list_free(Block& block) {
  if (block.pool->id() != kDefaultPool) return false;
  if (may_be_captured(block)) {
    block.captured = true;
    return false;
  }
  recent_frees_.add(block.range());
  return true;
}

// A graph may go on using an ordinary block after its free, such as a buffer from the warm-up that
// was later replaced. On the stock allocator that works until the block's own stream reuses it.
[[gnu::noinline]] void StreamPools::note_last_use(Block& block) {
  const bool stays = std::exchange(block.captured, false) ||
                     (block.pool->id() == kDefaultPool && may_be_captured(block));
  // It may still be listed, and that mark must not come after this one.
  if (stays) recent_frees_.fold_all();
  PoolArena::containing(block.address)
      ->set_last_use(block.range(), stays ? kLastEpoch : parts_.progress->now());
}

[[gnu::noinline]] void StreamPools::record(TraceEvent::Action action, const Block& block) {
  Stack stack;
  if (block.extras) stack = block.extras->freed_at ? block.extras->freed_at : block.extras->stack;
  parts_.journal.record(
      {action, {block.address, block.requested}, stream_, block.pool->id(), std::move(stack)});
}

bool StreamPools::record_stream(Pool& pool, Address address, Stream stream) {
  if (stream == stream_) return true;
  std::lock_guard lock(mutex_);
  Block* block = pool.find_around(address);
  if (block == nullptr || block->state != Block::State::kLive) return false;
  extras_of(*block).other_streams.add(stream);
  return true;
}

std::optional<BlockView> StreamPools::view(Pool& pool, Address address) {
  std::lock_guard lock(mutex_);
  const Block* block = pool.find_around(address);
  if (block == nullptr || !block->allocated()) return std::nullopt;
  Layout layout;
  for_each_overlapping(pool.extents(), block->range(),
                       [&](const auto& extent) { layout.add(extent->id()); });
  return BlockView{block->range(),
                   block->requested,
                   Arena::containing(address)->range(),
                   layout,
                   block->slot,
                   pool.id(),
                   stream_.handle,
                   block->extras ? block->extras->stack : nullptr,
                   &region_,
                   block->sleep,
                   pool.traits().classic};
}

bool StreamPools::has_block(Pool& pool, Range bytes) {
  std::lock_guard lock(mutex_);
  const Block* block = pool.find_around(bytes.start);
  return block != nullptr && block->allocated() && block->range().contains(bytes);
}

bool StreamPools::set_slot(Pool& pool, Address address, Slot slot) {
  std::lock_guard lock(mutex_);
  Block& block = *pool.find_around(address);
  if (block.state != Block::State::kLive || block.sleep != Sleep::kAwake) return false;
  block.slot = slot;
  return true;
}

std::vector<std::shared_ptr<Extent>> StreamPools::export_extents(Pool& pool, Range range) {
  std::lock_guard lock(mutex_);
  std::vector<std::shared_ptr<Extent>> extents;
  for_each_overlapping(pool.extents(), range, [&](const auto& extent) {
    extent->exported = true;
    extents.push_back(extent);
  });
  return extents;
}

void StreamPools::start_departures(const std::function<bool(PoolId)>& wanted, bool for_sleep,
                                   const Stack& stack, std::vector<Pool::Departure>& departures) {
  std::lock_guard lock(mutex_);
  finish_waiting_locked();
  if (wanted(kDefaultPool)) {
    recent_frees_.fold_all();
    growth_.take_vacated(departures);
  }
  std::vector<Pool::FreeExtent> free;
  const bool can_be_captured = stream_.handle != nullptr && stream_.handle != kNoStream;
  for (auto& [key, pool] : pools_) {
    if (!wanted(pool.id())) continue;
    // See Heap::allocate_cached(). A program knows not to empty the cache under such a graph, but
    // counts on it after a wake.
    const bool is_small_cache = pool.id() == kDefaultPool && pool.size_class() == SizeClass::kSmall;
    if (for_sleep && can_be_captured && is_small_cache) continue;
    pool.list_free_extents(free);
    pool.list_dormant_extents(free);
  }
  std::erase_if(free, [this](const Pool::FreeExtent& one) {
    return std::ranges::any_of(one.extent->foreign_captures, [this](Streams::CaptureId capture) {
      return parts_.captures.is_alive(capture);
    });
  });
  departures.reserve(departures.size() + free.size());
  for (const Pool::FreeExtent& extent : free) departures.push_back(growth_.take_out(extent, stack));
}

std::optional<Pool::Departure> StreamPools::start_largest_departure() {
  std::lock_guard lock(mutex_);
  std::vector<Pool::FreeExtent> free;
  for (auto& [key, pool] : pools_) pool.list_free_extents(free);
  if (free.empty()) return std::nullopt;
  const auto size = [](const Pool::FreeExtent& one) { return one.extent->range().size; };
  return growth_.take_out(std::ranges::max(free, {}, size), nullptr);
}

void StreamPools::finish_departure(Pool::Departure departure) {
  // The driver's part is slow, and needs no lock.
  if (Pool& pool = *departure.block->pool; pool.traits().classic) {
    std::unique_lock lock(mutex_);
    pool.remove_classic(*departure.block);
    lock.unlock();
    return departure.extent.reset();
  }
  departure.extent.reset();
  std::lock_guard lock(mutex_);
  const Pool& pool = *departure.block->pool;
  Pool::finish_departure(std::move(departure));
  check(pool, kWeightOfAnExtent);
}

void StreamPools::cancel_departure(Pool::Departure departure) {
  std::lock_guard lock(mutex_);
  growth_.put_back(std::move(departure));
}

void StreamPools::erase_empty_pools(const std::function<bool(PoolId)>& wanted) {
  std::lock_guard lock(mutex_);
  std::erase_if(pools_, [&](const auto& entry) {
    const Pool& pool = entry.second;
    return pool.id() != kDefaultPool && pool.empty() && wanted(pool.id());
  });
}

void StreamPools::stamp_frees(Epoch last) {
  const std::unique_lock lock(mutex_, std::try_to_lock);
  if (lock) recent_frees_.stamp_finished(last);
}

void StreamPools::stamp_before_wait() {
  const std::unique_lock lock(mutex_, std::try_to_lock);
  if (!lock) return;
  recent_frees_.stamp_finished(kLastEpoch);
  recent_frees_.join_stamped();
}

std::optional<Epoch> StreamPools::count_for(EarlyPolls& polls) {
  std::lock_guard lock(mutex_);
  return polls.count(early_poll_, *parts_.progress);
}

Epoch StreamPools::last_use(const Pool& pool, Range range) const {
  return pool.id() == kDefaultPool ? recent_frees_.last_use(range)
                                   : PoolArena::containing(range.start)->last_use(range);
}

void StreamPools::try_pool(PoolId id, SizeClass size_class,
                           const std::function<void(Pool&)>& visit) {
  const std::unique_lock lock(mutex_, std::try_to_lock);
  if (!lock) return;
  const auto entry = pools_.find({id, size_class});
  if (entry == pools_.end()) return;
  finish_waiting_locked();
  visit(entry->second);
  check(entry->second, kWeightOfAnExtent);
}

StreamPools::Parcel StreamPools::give_up(const Pool::FreeExtent& free, const Stack& stack) {
  // The taker does not know this stream's cohorts.
  const Range range = free.extent->range();
  PoolArena::containing(range.start)->set_last_use(range, last_use(*free.block->pool, range));
  Pool::Departure departure = growth_.take_out(free, stack);
  departure.block->pool->give_up(*departure.block);
  return {range, std::move(departure.extent)};
}

void StreamPools::take_over(const PoolSpec& spec, SizeClass size_class,
                            std::span<const Parcel> parcels, const Stack& stack) {
  std::lock_guard lock(mutex_);
  Pool& pool = pool_for(spec, size_class);
  for (const Parcel& parcel : parcels) growth_.take_over(pool, parcel.range, parcel.extent, stack);
  check(pool, kWeightOfAnExtent);
}

void StreamPools::change_pools(const std::function<void(Pool&)>& change) {
  std::lock_guard lock(mutex_);
  for (auto& [key, pool] : pools_) {
    change(pool);
    check(pool, kWeightOfAnExtent);
  }
}

void StreamPools::set_asleep(Pool& pool, Extent& extent, bool asleep) {
  pool.set_asleep(extent, asleep);
  growth_.count_backing(pool, extent.range(), !asleep, nullptr);
}

void StreamPools::for_each_pool(const std::function<void(const Pool&)>& visit) {
  std::lock_guard lock(mutex_);
  for (const auto& [key, pool] : pools_) visit(pool);
}

}  // namespace ipcrc
