#include "heap/heap.h"

#include <algorithm>
#include <stdexcept>

#include "heap/transfers.h"
#include "memory/range_map.h"

namespace ipcrc {
namespace {

StreamPools* find_stream(StreamPools* pools, StreamHandle stream, const Region& region) {
  while (pools != nullptr && (pools->stream().handle != stream || &pools->region() != &region)) {
    pools = pools->next;
  }
  return pools;
}

}  // namespace

Heap::Heap(Driver& driver, MemorySource& source, ExtentPolicy policy, StreamFences& fences,
           Journal& journal, SharingHooks* sharing, StreamProgress* progress)
    : captures_(fences.captures().of(driver)),
      fences_(fences),
      journal_(journal),
      sharing_(sharing),
      progress_(driver.streams() && source.granularity() == PoolArena::kPage ? progress : nullptr),
      supply_(driver, source, policy),
      private_pools_(driver, captures_, progress_) {
  if (Streams* streams = driver.streams()) streams->prepare_to_synchronize();
}

[[gnu::flatten]] Address Heap::allocate_cached(size_t bytes, StreamHandle stream,
                                               const Region& region) {
  if (bytes > FreeLists::kLargestSize) return 0;
  // Asking the stream about a foreign capture would add a tenth to the time of a small block. So
  // until one has been seen, such a block comes from the stream's cache, as on the stock allocator.
  const bool large = size_class_of(bytes) == SizeClass::kLarge;
  const bool may_be_routed = large || private_pools_.routing() || captures_.has_seen_foreign();
  const Request request{bytes, stream, may_be_routed ? private_pools_.route(stream) : PoolSpec{},
                        journal_.capture_stack(Tracer::Occasion::kAllocate)};
  if (request.pool.traits.stock) return 0;
  StreamPools& pools = pools_of(stream, region);
  if (early_polls_.are_on() && large && request.pool.id == kDefaultPool) [[unlikely]] {
    poll_early(pools);
  }
  const Address address = pools.allocate(request);
  journal_.flush();
  return address;
}

[[gnu::noinline]] void Heap::poll_early(StreamPools& pools) {
  if (pools.stream().handle == kNoStream) return;
  const std::optional<Epoch> last = pools.count_for(early_polls_);
  if (!last) return;
  for (StreamPools* other : all_streams()) {
    if (other->stream().handle != pools.stream().handle) other->stamp_frees(*last);
  }
  progress_->note_thread(driver());
  progress_->poll(pools.stream());
}

Request Heap::request_for(size_t bytes, StreamHandle stream, Placement placement,
                          const Region& region) {
  PoolSpec pool;
  if (placement == Placement::kInGraph) {
    pool.id = private_pools_.graph_of(stream);
    pool.traits = private_pools_.traits(pool.id);
  } else {
    pool = private_pools_.route(stream);
  }
  return {bytes,     stream,   pool,   journal_.capture_stack(Tracer::Occasion::kAllocate),
          placement, SIZE_MAX, &region};
}

Address Heap::search(const Request& request, bool polls) {
  using Effort = StreamPools::Effort;
  return allocate_slowly(request, polls ? Effort::kSearch : Effort::kSearchOnly);
}

Address Heap::transfer(const Request& request) {
  // A tracker may have registered an extent, and would hear that it was unmapped.
  if (progress_ == nullptr || request.stream == kNoStream || request.pool.traits.fixed ||
      request.placement == Placement::kRegistrable || journal_.tracks_extents()) {
    return 0;
  }
  if (const Address address = search(request)) return address;
  std::vector<StreamPools*> streams = all_streams(request.region);
  std::erase_if(streams, [](StreamPools* one) { return one->stream().handle == kNoStream; });
  if (streams.size() < 2) return 0;
  // Whoever holds this may be waiting for the device.
  if (const std::unique_lock releasing(releasing_mutex_, std::try_to_lock); releasing) {
    request.pool.id == kDefaultPool ? transfer_from_cache(request, streams)
                                    : transfer_from_graphs(request, streams);
  }
  return search(request, /*polls=*/false);
}

void Heap::transfer_from_cache(const Request& request, std::span<StreamPools* const> streams) {
  const Time began = Clock::now();
  const Stream stream{&driver(), request.stream};
  if (size_class_of(request.bytes) == SizeClass::kSmall || began < next_transfer_ ||
      captures_.under_way()) {
    return;
  }
  TransferSearch found(request, pools_of(request.stream, *request.region), streams);
  if (!found.has_offers()) return;
  progress_->note_thread(driver());
  // The work that this stream is about to queue would otherwise hide that it has passed.
  progress_->poll(stream);
  Epoch idle = progress_->passed_for(stream);
  if (!found.take_stretch(idle)) {
    const bool polled = found.has_offers(idle + 1) && progress_->poll_for(stream);
    idle = progress_->passed_for(stream);
    if (polled && found.has_offers(idle + 1)) early_polls_.begin();
    if (!found.take_stretch(idle)) found.gather(idle);
  }
  next_transfer_ = std::max(next_transfer_, began - std::chrono::seconds(1)) +
                   (Clock::now() - began) * supply_.policy().time_per_transfer;
}

// Graphs that share a pool never run at once. So what was free before this capture began is idle
// in its replays, whichever stream had it. No extent moves during a capture.
void Heap::transfer_from_graphs(const Request& request, std::span<StreamPools* const> streams) {
  const PoolTraits& traits = request.pool.traits;
  if (!traits.captured || traits.recycled ||
      private_pools_.graph_of(request.stream) != request.pool.id) {
    return;
  }
  TransferSearch found(request, pools_of(request.stream, *request.region), streams);
  if (!found.take_stretch(traits.before_capture)) found.extend(traits.before_capture);
}

void Heap::stamp_before_wait() {
  if (progress_ == nullptr) return;
  for (StreamPools* pools : all_streams()) pools->stamp_before_wait();
}

Address Heap::grow(const Request& request) {
  using Effort = StreamPools::Effort;
  private_pools_.end_failed_captures();
  // No extent may move: a graph may have captured a use of a block that has been freed since, a
  // tracker may have registered the extent, and blocks of no stream have no order to rely on.
  const bool stay =
      captures_.under_way() || journal_.tracks_extents() || request.stream == kNoStream;
  // The end of a foreign capture is not announced.
  if (!stay) pools_of(request.stream, *request.region).resume_after_capture();
  return allocate_slowly(request, stay ? Effort::kGrow : Effort::kMoveOrGrow);
}

Address Heap::allocate_slowly(const Request& request, StreamPools::Effort effort) {
  if (request.bytes > FreeLists::kLargestSize) return 0;
  const Address address =
      pools_of(request.stream, *request.region).allocate_slowly(request, effort);
  journal_.flush();
  return address;
}

Captures::Pause Heap::pause_captures() {
  private_pools_.end_failed_captures();
  return captures_.try_pause();
}

Address Heap::allocate_at(Range range, size_t requested) {
  Pool* pool = PoolArena::pool_at(range.start);
  const Request request{
      requested, nullptr, {}, journal_.capture_stack(Tracer::Occasion::kAllocate)};
  const bool possible = pool && &pool->parent().heap() == this && range.size > 0 &&
                        (range.start | range.size) % kBlockAlignment == 0;
  const Address address = possible ? pool->parent().allocate_at(*pool, range, request) : 0;
  journal_.flush();
  if (address != 0) return address;
  throw std::runtime_error("the " + format_size(range.size) +
                           " at this address are not free memory of this device's heap. Give the "
                           "address of a block that was freed, with no empty_cache() since.");
}

StreamPools& Heap::pools_of(StreamHandle stream, const Region& region) {
  const uint64_t hash = (address_of(stream) ^ address_of(&region)) * 0x9e3779b97f4a7c15;
  auto& bucket = buckets_[hash >> (64 - kBucketBits)];
  // Acquire: pairs with the release in add_stream().
  StreamPools* pools = find_stream(bucket.load(std::memory_order_acquire), stream, region);
  return pools ? *pools : add_stream(stream, region, bucket);
}

[[gnu::noinline]] StreamPools& Heap::add_stream(StreamHandle handle, const Region& region,
                                                std::atomic<StreamPools*>& bucket) {
  std::lock_guard lock(streams_mutex_);
  StreamPools* first = bucket.load(std::memory_order_relaxed);
  if (StreamPools* pools = find_stream(first, handle, region)) return *pools;
  // Room first: the statistics keep a pointer to whatever is constructed.
  streams_.reserve(streams_.size() + 1);
  const HeapParts parts{supply_, statistics_, captures_, fences_, journal_, progress_};
  if (progress_ && handle != kNoStream) progress_->note_use({&driver(), handle});
  StreamPools& pools = *streams_.emplace_back(
      std::make_unique<StreamPools>(*this, parts, Stream{&driver(), handle}, region));
  pools.next = first;
  bucket.store(&pools, std::memory_order_release);
  return pools;
}

std::vector<StreamPools*> Heap::all_streams(const Region* region) {
  std::lock_guard lock(streams_mutex_);
  std::vector<StreamPools*> all;
  for (const auto& pools : streams_) {
    if (region == nullptr || &pools->region() == region) all.push_back(pools.get());
  }
  return all;
}

Heap* Heap::of(Address address) {
  const Pool* pool = PoolArena::pool_at(address);
  return pool ? &pool->parent().heap() : nullptr;
}

[[gnu::flatten]] Freed Heap::free(Address address) {
  Pool* pool = PoolArena::pool_at(address);
  if (pool == nullptr) return {};
  Heap& heap = pool->parent().heap();
  const Freed freed =
      pool->parent().free(*pool, address, heap.journal_.capture_stack(Tracer::Occasion::kFree));
  heap.journal_.flush();
  if (freed.slot != kNoSlot) heap.sharing_->entered_limbo(freed.slot);
  return freed;
}

void Heap::make_spare(Address address) {
  if (Pool* pool = PoolArena::pool_at(address)) pool->parent().make_spare(*pool, address);
}

void Heap::reuse_spare(Address address) {
  if (Pool* pool = PoolArena::pool_at(address)) pool->parent().reuse_spare(*pool, address);
}

void Heap::set_withheld(Address address, bool withheld) {
  Pool& pool = *PoolArena::pool_at(address);
  pool.parent().set_withheld(pool, address, withheld);
}

bool Heap::reuse_withheld(Address address) {
  Pool& pool = *PoolArena::pool_at(address);
  return pool.parent().reuse_withheld(pool, address);
}

bool Heap::record_stream(Address address, Stream stream) {
  Pool* pool = PoolArena::pool_at(address);
  return pool && pool->parent().record_stream(*pool, address, stream);
}

std::optional<BlockView> Heap::view(Address address) {
  Pool* pool = PoolArena::pool_at(address);
  return pool ? pool->parent().view(*pool, address) : std::nullopt;
}

bool Heap::has_block(Range bytes) {
  Pool* pool = PoolArena::pool_at(bytes.start);
  return pool && pool->parent().heap().supply_.source().is_shareable() &&
         pool->parent().has_block(*pool, bytes);
}

bool Heap::is_recycled(Address address) {
  const Pool* pool = PoolArena::pool_at(address);
  return pool && pool->id() != kDefaultPool &&
         pool->parent().heap().private_pools_.traits(pool->id()).recycled;
}

bool Heap::set_slot(Address address, Slot slot) {
  Pool& pool = *PoolArena::pool_at(address);
  return pool.parent().set_slot(pool, address, slot);
}

// The journal waits for the next flush: the caller holds a lock that a tracker's free would need.
void Heap::end_limbo(Address address) {
  Pool& pool = *PoolArena::pool_at(address);
  pool.parent().end_limbo(pool, address);
}

std::vector<std::shared_ptr<Extent>> Heap::export_extents(Range range) {
  Pool& pool = *PoolArena::pool_at(range.start);
  return pool.parent().export_extents(pool, range);
}

std::shared_ptr<void> Heap::keep_awake(Range range) {
  const auto keepers = std::make_shared<std::vector<std::shared_ptr<void>>>();
  Pool* own = PoolArena::pool_at(range.start);
  if (own == nullptr) return keepers;
  own->parent().change_pools([&](Pool& pool) {
    for_each_overlapping(pool.extents(), range, [&](const auto& extent) {
      std::shared_ptr<void>& keeper = keepers->emplace_back(extent->keeper.lock());
      if (!keeper) extent->keeper = keeper = std::make_shared<char>();
    });
  });
  return keepers;
}

bool Heap::finish_waiting() {
  bool more = false;
  for (StreamPools* pools : all_streams()) more |= pools->finish_waiting();
  journal_.flush();
  return more;
}

void Heap::wait_for_streams() {
  resume_after_capture();
  if (!finish_waiting()) return;
  synchronize();
  finish_waiting();
}

bool Heap::awaits_streams(PoolId id) {
  bool any = false;
  for_each_pool([&](const Pool& pool) {
    if (pool.id() == id)
      pool.for_each_block([&](const Block& block) { any |= block.awaits_streams; });
  });
  return any;
}

bool Heap::wait_for_device() {
  const Captures::Pause pause = pause_captures();
  if (pause) synchronize();
  return static_cast<bool>(pause);
}

void Heap::resume_after_capture() {
  for (StreamPools* pools : all_streams()) pools->resume_after_capture();
}

void Heap::synchronize() {
  if (Streams* streams = driver().streams()) streams->synchronize_beside_captures();
}

size_t Heap::release_free_extents(PoolId only, const Region* region) {
  const Stack stack = journal_.capture_stack(Tracer::Occasion::kFree);
  std::vector<ExtentId> exported;
  const size_t released = release_unless_capturing(only, region, stack, exported);
  if (!exported.empty()) sharing_->extents_released(exported);
  return released;
}

size_t Heap::release_unless_capturing(PoolId only, const Region* region, const Stack& stack,
                                      std::vector<ExtentId>& exported) {
  std::lock_guard releasing(releasing_mutex_);
  const Captures::Pause pause = pause_captures();
  if (!pause) return 0;
  // As the stock allocator counts them: once for each emptying, even if no wait is needed.
  if (only == kDefaultPool) statistics_.count(&Readings::synchronizations);
  const auto wanted = [&](PoolId id) {
    // Each extent of foreign graphs knows which of them have used it.
    return (only == kDefaultPool || id == only) &&
           (id == kForeignGraphs || private_pools_.users(id) == 0);
  };
  const auto pools_for = [](const Pool::Departure& departure) -> StreamPools& {
    return departure.block->pool->parent();
  };

  if (only == kDefaultPool || awaits_streams(only)) wait_for_streams();
  // Unmapping does not wait for kernels. Once the extents are out of use no more can be queued on
  // them, so one wait covers all, and no stream's lock is held meanwhile.
  std::vector<Pool::Departure> departures;
  try {
    for (StreamPools* pools : all_streams(region))
      pools->start_departures(wanted, /*for_sleep=*/region != nullptr, stack, departures);
    if (!departures.empty()) synchronize();
  } catch (...) {
    for (auto& departure : departures) pools_for(departure).cancel_departure(departure);
    throw;
  }
  // A tracker deregisters a segment while it is still there.
  journal_.flush();
  size_t released = 0;
  for (auto& departure : departures) {
    if (!departure.moved && !departure.extent->asleep) released += departure.extent->range().size;
    if (departure.extent->exported) exported.push_back(departure.extent->id());
    StreamPools& pools = pools_for(departure);
    pools.finish_departure(std::move(departure));
  }
  if (only == kDefaultPool && region == nullptr) discard_free_blocks();
  if (progress_ != nullptr) return_holes(all_streams(region));
  for (StreamPools* pools : all_streams(region)) pools->erase_empty_pools(wanted);
  return released;
}

// Pinned pages can't be given back, and a device's extent goes only as a whole.
void Heap::discard_free_blocks() {
  if (driver().streams() != nullptr || !supply_.source().is_shareable()) return;
  for_each_pool([this](const Pool& pool) {
    pool.for_each_free_block(kMiB, [this](const Block& block) { driver().discard(block.range()); });
  });
}

size_t Heap::release_extent_of_no_stream() {
  StreamPools& pools = pools_of(kNoStream, kDefaultRegion);
  std::optional<Pool::Departure> departure = pools.start_largest_departure();
  if (!departure) return 0;
  const size_t size = departure->extent->range().size;
  journal_.flush();
  pools.finish_departure(std::move(*departure));
  return size;
}

size_t Heap::largest_free(StreamHandle stream, const Region& region) {
  const PoolId id = private_pools_.route(stream).id;
  size_t largest = 0;
  pools_of(stream, region).for_each_pool([&](const Pool& pool) {
    if (pool.id() == id) largest = std::max(largest, pool.largest_free());
  });
  return largest;
}

void Heap::for_each_pool(const std::function<void(const Pool&)>& visit) {
  for (StreamPools* pools : all_streams()) pools->for_each_pool(visit);
}

}  // namespace ipcrc
