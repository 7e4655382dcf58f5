#include "heap/stream_pools.h"

#include "heap/range_map.h"

namespace ipcrc {

StreamPools::StreamPools(Heap& heap, Stream stream, Marks& marks, Statistics& statistics)
    : heap_(heap), stream_(stream), marks_(marks), statistics_(statistics), waiting_(marks) {
  for (const SizeClass size_class : {SizeClass::kSmall, SizeClass::kLarge}) {
    const auto entry =
        pools_.try_emplace({kDefaultPool, size_class}, *this, kDefaultPool, size_class).first;
    default_pools_[static_cast<size_t>(size_class)] = &entry->second;
  }
  statistics.enroll(tally_);
}

Pool& StreamPools::pool_for(PoolId id, SizeClass size_class) {
  if (id == kDefaultPool) return *default_pools_[static_cast<size_t>(size_class)];
  return pools_.try_emplace({id, size_class}, *this, id, size_class).first->second;
}

Address StreamPools::allocate(PoolId id, size_t requested) {
  const size_t size = round_up(requested, kBlockAlignment);
  std::lock_guard lock(mutex_);
  if (waiting_.needs_polling()) finish_waiting_locked();
  return hand_out(pool_for(id, size_class_of(size)).take(size), requested);
}

Address StreamPools::allocate_growing(PoolId id, size_t requested, Supply& supply) {
  const size_t size = round_up(requested, kBlockAlignment);
  std::lock_guard lock(mutex_);
  finish_waiting_locked();
  Pool& pool = pool_for(id, size_class_of(size));
  Block* block = pool.take_thoroughly(size);
  if (block == nullptr && grow(pool, size, supply)) block = pool.take_thoroughly(size);
  return hand_out(block, requested);
}

Address StreamPools::hand_out(Block* block, size_t requested) {
  if (block == nullptr) return 0;
  block->requested = requested;
  const SizeClass size_class = block->pool->size_class();
  bool over = tally_.raise(Gauge::kAllocatedBlocks, size_class, 1);
  over |= tally_.raise(Gauge::kAllocatedBytes, size_class, block->size);
  over |= tally_.raise(Gauge::kActiveBlocks, size_class, 1);
  over |= tally_.raise(Gauge::kActiveBytes, size_class, block->size);
  over |= tally_.raise(Gauge::kRequestedBytes, size_class, requested);
  if (over) statistics_.settle(tally_);
  return block->address;
}

bool StreamPools::grow(Pool& pool, size_t size, Supply& supply) {
  if (size > supply.limit()) return false;
  const std::optional<Pool::Site> site = pool.find_site(supply.driver(), size);
  if (!site || !supply.allows(site->shortfall)) return false;

  // All of the extents or none, so that a request that fails leaves nothing behind.
  std::vector<std::shared_ptr<Extent>> extents;
  const Range hole = site->hole->range();
  for (size_t made = 0; made < site->shortfall; made += extents.back()->range().size) {
    extents.push_back(supply.make({hole.start + made, hole.size - made}, site->shortfall - made,
                                  pool.reserved()));
    if (!extents.back()) return false;
  }
  Block* rest = site->hole;
  for (const auto& extent : extents) {
    rest = pool.add_extent(*rest, extent);
    bool over = tally_.raise(Gauge::kExtents, pool.size_class(), 1);
    over |= tally_.raise(Gauge::kReservedBytes, pool.size_class(), extent->range().size);
    if (over) statistics_.settle(tally_);
  }
  return true;
}

std::optional<Slot> StreamPools::free(Pool& pool, Address address) {
  std::unique_lock lock(mutex_);
  Block* block = pool.find(address);
  if (block == nullptr || block->state != Block::State::kLive) return std::nullopt;
  const Slot slot = block->slot;
  block->state = Block::State::kDropped;
  if (slot == kNoSlot) count_unallocated(*block);
  if (block->other_streams) {
    drop_slowly(*block, lock);
  } else if (slot == kNoSlot) {
    recycle(*block);
  }
  return slot;
}

void StreamPools::drop_slowly(Block& block, std::unique_lock<std::mutex>& lock) {
  const std::unique_ptr<StreamSet> streams = std::move(block.other_streams);
  // If marking fails the block waits for ever, which is safe: the device is broken or going away.
  block.awaits_streams = true;
  lock.unlock();
  Fence fence;
  fence.add(marks_, *streams);
  lock.lock();
  waiting_.add(&block, std::move(fence));
  finish_waiting_locked();
}

void StreamPools::end_limbo(Pool& pool, Address address) {
  std::lock_guard lock(mutex_);
  Block& block = *pool.find(address);
  block.slot = kNoSlot;
  count_unallocated(block);
  if (!block.awaits_streams) recycle(block);
}

void StreamPools::finish_waiting() {
  std::lock_guard lock(mutex_);
  finish_waiting_locked();
}

void StreamPools::finish_waiting_locked() {
  waiting_.take_passed([this](Block* block) {
    block->awaits_streams = false;
    if (block->slot == kNoSlot) recycle(*block);
  });
}

void StreamPools::resume_after_capture() {
  std::lock_guard lock(mutex_);
  waiting_.resume_after_capture();
}

void StreamPools::count_unallocated(const Block& block) {
  tally_.lower(Gauge::kAllocatedBlocks, block.pool->size_class(), 1);
  tally_.lower(Gauge::kAllocatedBytes, block.pool->size_class(), block.size);
}

void StreamPools::recycle(Block& block) {
  const SizeClass size_class = block.pool->size_class();
  tally_.lower(Gauge::kActiveBlocks, size_class, 1);
  tally_.lower(Gauge::kActiveBytes, size_class, block.size);
  tally_.lower(Gauge::kRequestedBytes, size_class, block.requested);
  block.pool->put_back(block);
}

void StreamPools::record_stream(Pool& pool, Address address, Stream stream) {
  if (stream == stream_) return;
  std::lock_guard lock(mutex_);
  Block* block = pool.find_around(address);
  if (block == nullptr || block->state != Block::State::kLive) return;
  if (!block->other_streams) block->other_streams = std::make_unique<StreamSet>();
  block->other_streams->add(stream);
}

std::optional<BlockView> StreamPools::view(Pool& pool, Address address) {
  std::lock_guard lock(mutex_);
  const Block* block = pool.find_around(address);
  if (block == nullptr) return std::nullopt;
  if (block->state == Block::State::kDropped && block->slot == kNoSlot) return std::nullopt;
  BlockView view{block->range(), block->requested, Arena::containing(address)->range(), Layout{},
                 block->slot};
  for_each_overlapping(pool.extents(), block->range(),
                       [&](const auto& extent) { view.layout.add(extent->id()); });
  return view;
}

void StreamPools::set_slot(Pool& pool, Address address, Slot slot) {
  std::lock_guard lock(mutex_);
  pool.find_around(address)->slot = slot;
}

std::vector<std::shared_ptr<Extent>> StreamPools::extents_under(Pool& pool, Range range) {
  std::lock_guard lock(mutex_);
  std::vector<std::shared_ptr<Extent>> extents;
  for_each_overlapping(pool.extents(), range,
                       [&](const auto& extent) { extents.push_back(extent); });
  return extents;
}

void StreamPools::start_departures(const std::function<bool(PoolId)>& wanted,
                                   std::vector<Pool::Departure>& departures) {
  std::lock_guard lock(mutex_);
  finish_waiting_locked();
  for (auto& [key, pool] : pools_) {
    if (wanted(pool.id())) pool.start_departures(departures);
  }
}

void StreamPools::finish_departure(Pool::Departure departure) {
  departure.extent.reset();
  std::lock_guard lock(mutex_);
  Pool& pool = *departure.block->pool;
  tally_.lower(Gauge::kExtents, pool.size_class(), 1);
  tally_.lower(Gauge::kReservedBytes, pool.size_class(), departure.block->size);
  pool.finish_departure(*departure.block);
}

void StreamPools::cancel_departure(Pool::Departure departure) {
  std::lock_guard lock(mutex_);
  Pool& pool = *departure.block->pool;
  pool.cancel_departure(std::move(departure));
}

void StreamPools::erase_empty_pools(const std::function<bool(PoolId)>& wanted) {
  std::lock_guard lock(mutex_);
  std::erase_if(pools_, [&](const auto& entry) {
    const Pool& pool = entry.second;
    return pool.id() != kDefaultPool && pool.reserved() == 0 && wanted(pool.id());
  });
}

void StreamPools::for_each_pool(const std::function<void(const Pool&)>& visit) {
  std::lock_guard lock(mutex_);
  for (const auto& [key, pool] : pools_) visit(pool);
}

}  // namespace ipcrc
