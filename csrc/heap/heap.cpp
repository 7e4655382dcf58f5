#include "heap/heap.h"

#include <algorithm>

namespace ipcrc {
namespace {

Pool* pool_around(Address address) {
  const Arena* arena = Arena::containing(address);
  return arena ? &arena->pool() : nullptr;
}

StreamPools* find_stream(StreamPools* pools, StreamHandle stream) {
  while (pools != nullptr && pools->stream().handle != stream) pools = pools->next;
  return pools;
}

}  // namespace

Heap::Heap(Driver& driver, Marks& marks, Hooks& hooks)
    : marks_(marks), hooks_(hooks), supply_(driver) {}

Address Heap::allocate(size_t bytes, StreamHandle stream) {
  if (bytes > FreeLists::kLargestSize) fail(bytes);
  StreamPools& pools = pools_of(stream);
  const PoolId id = private_pools_.route(stream);
  if (const Address address = pools.allocate(id, bytes)) return address;
  return allocate_slowly(pools, id, bytes);
}

Address Heap::allocate_slowly(StreamPools& pools, PoolId id, size_t bytes) {
  hooks_.reclaim(Hooks::Urgency::kBeforeGrowing);
  if (const Address address = pools.allocate_growing(id, bytes, supply_)) return address;

  statistics_.count(&Readings::retries);
  hooks_.reclaim(Hooks::Urgency::kBeforeFailing);
  release_free_extents();
  if (const Address address = pools.allocate_growing(id, bytes, supply_)) return address;
  fail(bytes);
}

void Heap::fail(size_t bytes) {
  statistics_.count(&Readings::failures);
  const Readings readings = statistics_.read();
  const auto allocated = static_cast<size_t>(readings(Gauge::kAllocatedBytes).current);
  const auto reserved = static_cast<size_t>(readings(Gauge::kReservedBytes).current);
  const Driver::Capacity capacity = driver().capacity();
  const bool host = driver().index() == Driver::kHostIndex;

  // Programs that retry with a smaller batch look for the first four words.
  std::string text = host ? "Out of shareable host memory." : "CUDA out of memory.";
  text += " Tried to allocate " + format_size(bytes) + ". ";
  text += host ? "The machine" : "GPU " + std::to_string(driver().index());
  text += " has " + format_size(capacity.total) + ", of which " + format_size(capacity.free) +
          " is free. ";
  if (supply_.limit() < supply_.total()) {
    text += "The memory fraction allows this process " + format_size(supply_.limit()) + ". ";
  }
  text += "It has " + format_size(allocated) + " allocated, and " +
          format_size(reserved - std::min(reserved, allocated)) + " cached that could not be used.";
  throw OutOfMemory(std::move(text), driver());
}

StreamPools& Heap::pools_of(StreamHandle stream) {
  const uint64_t hash = reinterpret_cast<uintptr_t>(stream) * 0x9e3779b97f4a7c15;
  auto& bucket = buckets_[hash >> (64 - kBucketBits)];
  // Acquire: pairs with the release in add_stream().
  StreamPools* pools = find_stream(bucket.load(std::memory_order_acquire), stream);
  return pools ? *pools : add_stream(stream, bucket);
}

StreamPools& Heap::add_stream(StreamHandle stream, std::atomic<StreamPools*>& bucket) {
  std::lock_guard lock(streams_mutex_);
  StreamPools* first = bucket.load(std::memory_order_relaxed);
  if (StreamPools* pools = find_stream(first, stream)) return *pools;
  // Room first: the statistics keep a pointer to whatever is constructed.
  streams_.reserve(streams_.size() + 1);
  StreamPools& pools = *streams_.emplace_back(
      std::make_unique<StreamPools>(*this, Stream{&driver(), stream}, marks_, statistics_));
  pools.next = first;
  bucket.store(&pools, std::memory_order_release);
  return pools;
}

std::vector<StreamPools*> Heap::all_streams() {
  std::lock_guard lock(streams_mutex_);
  std::vector<StreamPools*> all;
  for (const auto& pools : streams_) all.push_back(pools.get());
  return all;
}

Heap* Heap::of(Address address) {
  const Pool* pool = pool_around(address);
  return pool ? &pool->parent().heap() : nullptr;
}

bool Heap::free(Address address) {
  Pool* pool = pool_around(address);
  if (pool == nullptr) return false;
  StreamPools& pools = pool->parent();
  const std::optional<Slot> slot = pools.free(*pool, address);
  if (slot && *slot != kNoSlot) pools.heap().hooks_.entered_limbo(*slot);
  return slot.has_value();
}

void Heap::record_stream(Address address, Stream stream) {
  if (Pool* pool = pool_around(address)) pool->parent().record_stream(*pool, address, stream);
}

std::optional<BlockView> Heap::view(Address address) {
  Pool* pool = pool_around(address);
  return pool ? pool->parent().view(*pool, address) : std::nullopt;
}

void Heap::set_slot(Address address, Slot slot) {
  Pool& pool = *pool_around(address);
  pool.parent().set_slot(pool, address, slot);
}

void Heap::end_limbo(Address address) {
  Pool& pool = *pool_around(address);
  pool.parent().end_limbo(pool, address);
}

std::vector<std::shared_ptr<Extent>> Heap::extents_under(Range range) {
  Pool& pool = *pool_around(range.start);
  return pool.parent().extents_under(pool, range);
}

void Heap::finish_waiting() {
  for (StreamPools* pools : all_streams()) pools->finish_waiting();
}

void Heap::resume_after_capture() {
  for (StreamPools* pools : all_streams()) pools->resume_after_capture();
}

void Heap::synchronize() {
  if (Streams* streams = driver().streams()) {
    streams->synchronize();
    statistics_.count(&Readings::synchronizations);
  }
}

void Heap::release_free_extents(PoolId only) {
  // This also makes a second caller wait, who would otherwise fail while memory is on its way back.
  std::unique_lock not_capturing = private_pools_.keep_from_routing();
  if (!not_capturing) return;
  const auto wanted = [&](PoolId id) {
    return (only == kDefaultPool || id == only) && private_pools_.users(id) == 0;
  };
  const auto pools_for = [](const Pool::Departure& departure) -> StreamPools& {
    return departure.block->pool->parent();
  };

  resume_after_capture();
  finish_waiting();
  const Readings readings = statistics_.read();
  if (readings(Gauge::kActiveBlocks).current > readings(Gauge::kAllocatedBlocks).current) {
    synchronize();
  }
  // Unmapping does not wait for kernels. Once the extents are out of use no more can be queued on
  // them, so one wait covers all, and no stream's lock is held meanwhile.
  std::vector<Pool::Departure> departures;
  try {
    for (StreamPools* pools : all_streams()) pools->start_departures(wanted, departures);
    if (!departures.empty()) synchronize();
  } catch (...) {
    for (auto& departure : departures) pools_for(departure).cancel_departure(departure);
    throw;
  }
  std::vector<ExtentId> released;
  for (auto& departure : departures) {
    released.push_back(departure.extent->id());
    StreamPools& pools = pools_for(departure);
    pools.finish_departure(std::move(departure));
  }
  for (StreamPools* pools : all_streams()) pools->erase_empty_pools(wanted);
  not_capturing.unlock();
  if (!released.empty()) hooks_.extents_released(released);
}

void Heap::grant_to_peers() {
  for_each_pool([this](const Pool& pool) {
    for (const auto& [address, extent] : pool.extents()) driver().grant(extent->range());
  });
}

size_t Heap::largest_free(StreamHandle stream) {
  const PoolId id = private_pools_.route(stream);
  size_t largest = 0;
  pools_of(stream).for_each_pool([&](const Pool& pool) {
    if (pool.id() == id) largest = std::max(largest, pool.largest_free());
  });
  return largest;
}

void Heap::for_each_pool(const std::function<void(const Pool&)>& visit) {
  for (StreamPools* pools : all_streams()) pools->for_each_pool(visit);
}

}  // namespace ipcrc
