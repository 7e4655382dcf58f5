#include "pinned/pinned_heap.h"

#include <algorithm>

namespace ipcrc {
namespace {

// Frees and misses retire blocks too, so the thread only has to see to the last ones.
constexpr Duration kRetireStep = std::chrono::milliseconds(5);
// Part of an extent can't be released, so a block is not cut from one that is this much larger.
constexpr size_t kMostPinnedByOneBlock = 64;

// A copy can't span two extents, so each holds a whole number of such blocks and wastes nothing.
// Their number grows as a logarithm, for less than a hundredth that is pinned ahead of need.
size_t pinned_extent_size(size_t block_size, size_t reserved, size_t page) {
  const size_t least = std::clamp(reserved / 128, kHugePage, 64 * kMiB);
  const size_t size = round_up(round_up(least, block_size), page);
  const size_t whole = round_up(size, kHugePage);
  return whole - size <= size / 128 ? whole : size;
}

}  // namespace

PinnedHeap::PinnedHeap(Driver& gpu, size_t idle_limit, PoolsOf pools_of)
    : driver_(*gpu.streams()),
      pools_of_(std::move(pools_of)),
      waiting_(fences_),
      pools_{Pool(nullptr, {}, SizeClass::kSmall), Pool(nullptr, {}, SizeClass::kLarge)},
      devices_{&gpu},
      watch_(idle_limit),
      trimmer_("ipcrc-unpin", [this] { return trim_excess(); }),
      retirer_("ipcrc-pinned",
               [this] { return retire_passed() ? Clock::now() + kRetireStep : kNever; }) {}

Address PinnedHeap::allocate(size_t bytes, std::optional<Stream> current) {
  if (bytes > FreeLists::kLargestSize) {
    throw OutOfPinnedMemory("Host out of memory. Tried to pin " + format_size(bytes) +
                            ", which no machine has. Check the tensor's size.");
  }
  // Large buffers start on a page, as programs that read files straight into them expect.
  const size_t size = round_up(bytes, bytes > kMiB ? driver_.granularity() : kBlockAlignment);
  const std::optional<Graph> graph = current ? graph_of(*current) : std::nullopt;
  const Address address = take(size, graph, Fit::kSparing);
  return address != 0 ? address : allocate_slowly(size, graph);
}

bool PinnedHeap::Graph::may_replay() const {
  return id == kForeignGraphs ? is_alive() : pools->users(id) > 0;
}

std::optional<PinnedHeap::Graph> PinnedHeap::graph_of(Stream stream) {
  const Streams::CaptureId capture = stream.driver->streams()->capture_of(stream.handle);
  if (capture == Streams::kNoCapture) return std::nullopt;
  PrivatePools& pools = pools_of_(*stream.driver);
  const PoolId id = pools.graph_of(stream.handle);
  if (id == kDefaultPool) return std::nullopt;
  pools.captures().follow_graph(stream.handle, capture);
  std::lock_guard lock(mutex_);
  devices_.insert(stream.driver);
  return Graph{&pools, id, capture};
}

Address PinnedHeap::take(size_t size, std::optional<Graph> graph, Fit fit) {
  std::lock_guard lock(mutex_);
  if (const Address address = graph ? reuse_temporary(size, *graph) : 0) return address;
  Pool& pool = pool_for(size);
  if (pool.size_class() == SizeClass::kLarge && fit == Fit::kSparing &&
      pool.fit_for(size) / kMostPinnedByOneBlock > size) {
    return 0;
  }
  Block* block = pool.take(size);
  if (block == nullptr) block = pool.take_thoroughly(size);
  return block != nullptr ? hand_out(*block, graph) : 0;
}

Address PinnedHeap::reuse_temporary(size_t size, Graph graph) {
  const auto entry = temporaries_.lower_bound({graph.pools, graph.id, size, nullptr});
  if (entry == temporaries_.end()) return 0;
  const auto [pools, id, its_size, block] = *entry;
  if (pools != graph.pools || id != graph.id || its_size / 2 > size) return 0;
  temporaries_.erase(entry);
  captured_[block].graphs.insert(graph);
  block->state = Block::State::kLive;
  stats_.live_bytes.raise(block->size);
  return block->address;
}

Address PinnedHeap::hand_out(Block& block, std::optional<Graph> graph) {
  if (graph) captured_[&block].graphs.insert(*graph);
  stats_.live_bytes.raise(block.size);
  stats_.active_bytes.raise(block.size);
  stats_.active_blocks.raise(1);
  note_idle();
  return block.address;
}

Address PinnedHeap::allocate_slowly(size_t size, std::optional<Graph> graph) {
  std::string obstacle;
  // Foreign captures and those that fail end unannounced.
  if (!graph) follow_graphs();
  retire_passed();
  if (const Address address = take(size, graph, Fit::kSparing)) return address;
  if (const Address address = grow(size, graph, obstacle)) return address;
  if (const Address address = take(size, graph, Fit::kAny)) return address;

  if (size <= driver_.capacity().total) {
    if (Pauses pauses; wait_for_devices(pauses)) retire_passed();
    if (const Address address = take(size, graph, Fit::kAny)) return address;
    trim(kAll);
    if (const Address address = grow(size, graph, obstacle)) return address;
  }
  const PinnedStats now = stats();
  throw OutOfPinnedMemory(
      "Host out of memory. Tried to pin " + format_size(size) + ", and " + obstacle +
      ". This process has pinned " + format_size(now.reserved_bytes.current) + ", with " +
      format_size(now.live_bytes.current) + " in live tensors. Pin less, or give it more memory.");
}

// Pinning is slow, and meanwhile other threads go on with the blocks that there are.
Address PinnedHeap::grow(size_t size, std::optional<Graph> graph, std::string& obstacle) {
  std::lock_guard growing(growing_mutex_);
  if (const Address address = take(size, graph, Fit::kSparing)) return address;
  std::unique_lock lock(mutex_);
  Pool& pool = pool_for(size);
  const size_t extent_size = pinned_extent_size(size, pool.reserved(), driver_.granularity());
  lock.unlock();

  const Time began = Clock::now();
  const std::optional<Driver::Handle> handle = driver_.create(extent_size);
  if (!handle) {
    const Driver::Capacity left = driver_.capacity();
    obstacle = "only " + format_size(left.free) + " is available of " + format_size(left.total);
    return 0;
  }
  const auto owned = std::make_shared<OwnedHandle>(driver_, *handle);
  lock.lock();
  // A hole on either side keeps it from merging with its neighbours.
  Block* hole = pool.find_hole(driver_, extent_size + 2 * kHugePage);
  if (hole == nullptr) {
    obstacle = "its addresses have run out (is `ulimit -v` set?)";
    return 0;
  }
  const Range range{round_up(hole->address + 1, kHugePage), extent_size};
  lock.unlock();
  std::shared_ptr<Extent> extent;
  try {
    extent = std::make_shared<Extent>(owned, range);
  } catch (const std::runtime_error& error) {
    obstacle = error.what();
    return 0;
  }

  lock.lock();
  pool.add_extent(*hole, std::move(extent));
  stats_.extents.raise(1);
  stats_.reserved_bytes.raise(extent_size);
  stats_.pinning.add(Clock::now() - began);
  watch_.grew_for(size, began);
  return hand_out(*pool.take_thoroughly(size), graph);
}

Pool* PinnedHeap::pool_around(Address address) {
  const Arena* arena = Arena::containing(address);
  for (Pool& pool : pools_) {
    if (arena != nullptr && &arena->pool() == &pool) return &pool;
  }
  return nullptr;
}

bool PinnedHeap::record_stream(Address address, Stream stream) {
  const std::optional<Graph> graph = graph_of(stream);
  std::lock_guard lock(mutex_);
  Pool* pool = pool_around(address);
  Block* block = pool ? pool->find_around(address) : nullptr;
  if (block == nullptr || block->state != Block::State::kLive) return false;
  devices_.insert(stream.driver);
  if (graph) {
    Captured& captured = captured_[block];
    captured.graphs.insert(*graph);
    captured.used = true;
    captured.ended = false;
  } else {
    if (!block->extras) block->extras = std::make_unique<Block::Extras>();
    block->extras->other_streams.add(stream);
  }
  return true;
}

void PinnedHeap::free(Address address) {
  std::unique_lock lock(mutex_);
  Pool* pool = pool_around(address);
  Block* block = pool ? pool->find(address) : nullptr;
  if (block == nullptr || block->state != Block::State::kLive) return;
  block->state = Block::State::kDropped;
  stats_.live_bytes.lower(block->size);
  const std::unique_ptr<Block::Extras> used = std::move(block->extras);
  if (!used) return retire(*block);

  // If marking fails the block waits for ever, which is safe: the device is broken or going away.
  block->awaits_streams = true;
  lock.unlock();
  FenceSet fence;
  StreamSet lasting;
  for (const Stream stream : used->other_streams) {
    // The stock allocator touches the stream now, and the program may destroy it right after.
    stream.lasts ? lasting.add(stream) : fence.add_at_once(fences_, {stream.driver, stream.handle});
  }
  fence.add(fences_, lasting);
  {
    std::lock_guard waiting(waiting_mutex_);
    waiting_.add(block, std::move(fence));
  }
  if (retire_passed()) retirer_.run_by(Clock::now() + kRetireStep);
}

bool PinnedHeap::retire_passed() {
  std::lock_guard waiting(waiting_mutex_);
  waiting_.take_passed([this](Block* block) {
    std::lock_guard lock(mutex_);
    block->awaits_streams = false;
    retire(*block);
  });
  return waiting_.needs_polling();
}

// The block is dropped, and no stream's queue has a use of it.
void PinnedHeap::retire(Block& block) {
  const auto entry = captured_.find(&block);
  if (entry != captured_.end() && !entry->second.ended) {
    const Graph graph = *entry->second.graphs.begin();
    if (!entry->second.used) temporaries_.emplace(graph.pools, graph.id, block.size, &block);
    return;
  }
  stats_.active_bytes.lower(block.size);
  stats_.active_blocks.lower(1);
  if (entry == captured_.end()) {
    block.pool->put_back(block);
  } else {
    orphans_.emplace(&block, std::move(captured_.extract(entry).mapped().graphs));
  }
  note_idle();
}

void PinnedHeap::follow_graphs() {
  {
    std::lock_guard lock(mutex_);
    std::set<PrivatePools*> caught_up;
    for (auto next = captured_.begin(); next != captured_.end();) {
      auto& [block, captured] = *next++;
      if (captured.ended) continue;
      const Graph first = *captured.graphs.begin();
      bool may_replay = false;
      std::erase_if(captured.graphs, [&](const Graph& graph) {
        if (caught_up.insert(graph.pools).second) graph.pools->end_failed_captures();
        const bool this_one_may = graph.may_replay();
        may_replay |= this_one_may;
        return !this_one_may && !graph.is_alive();
      });
      if (may_replay) continue;
      captured.ended = true;
      temporaries_.erase({first.pools, first.id, block->size, block});
      if (block->state == Block::State::kDropped && !block->awaits_streams) retire(*block);
    }
    std::erase_if(orphans_, [](const auto& entry) {
      if (std::ranges::any_of(entry.second, &Graph::is_alive)) return false;
      entry.first->pool->put_back(*entry.first);
      return true;
    });
  }
  std::lock_guard waiting(waiting_mutex_);
  waiting_.resume_after_capture();
  if (waiting_.needs_polling()) retirer_.run_by(Clock::now() + kRetireStep);
}

bool PinnedHeap::wait_for_devices(Pauses& pauses, bool in_background) {
  std::unique_lock lock(mutex_);
  const std::set<Driver*> devices = devices_;
  for (Driver* device : devices) {
    if (!pauses.emplace_back(device->captures().try_pause())) return false;
  }
  const auto orphans = std::exchange(orphans_, {});
  lock.unlock();
  for (Driver* device : devices) {
    Streams& streams = *device->streams();
    in_background ? streams.synchronize() : streams.synchronize_beside_captures();
  }
  lock.lock();
  for (const auto& [block, graphs] : orphans) block->pool->put_back(*block);
  return true;
}

void PinnedHeap::note_idle() {
  if (watch_.note(stats_.idle_bytes(), Clock::now)) trimmer_.run_by(watch_.due());
}

std::optional<Pool::FreeExtent> PinnedHeap::largest_free_extent() {
  std::vector<Pool::FreeExtent> free;
  for (Pool& pool : pools_) pool.list_free_extents(free);
  if (free.empty()) return std::nullopt;
  return std::ranges::max(free, {}, [](const auto& one) { return one.extent->range().size; });
}

std::optional<size_t> PinnedHeap::trim(size_t bytes) {
  std::lock_guard trimming(trimming_mutex_);
  std::unique_lock lock(mutex_);
  if (orphans_.empty() && !largest_free_extent()) return 0;
  lock.unlock();
  // Unpinning would wait too, but it holds up every launch while it does.
  Pauses pauses;
  if (!wait_for_devices(pauses, bytes != kAll)) return std::nullopt;
  retire_passed();
  lock.lock();

  size_t released = 0;
  // The program may have a use for some by now.
  while (released < bytes && stats_.idle_bytes() > (bytes == kAll ? 0 : watch_.limit())) {
    const std::optional<Pool::FreeExtent> largest = largest_free_extent();
    if (!largest) break;
    Pool::Departure departure = largest->block->pool->start_departure(*largest);
    const size_t size = departure.block->size;
    lock.unlock();

    const Time began = Clock::now();
    departure.extent.reset();
    const Time ended = Clock::now();
    std::lock_guard growing(growing_mutex_);
    lock.lock();
    Pool::finish_departure(std::move(departure));
    stats_.extents.lower(1);
    stats_.reserved_bytes.lower(size);
    stats_.unpinning.add(ended - began);
    if (bytes != kAll) watch_.trimmed(size, ended);
    note_idle();
    released += size;
  }
  return released;
}

Time PinnedHeap::trim_excess() {
  std::unique_lock lock(mutex_);
  const size_t idle = stats_.idle_bytes();
  if (const size_t excess = watch_.take_excess(Clock::now())) {
    const bool all = excess == idle - watch_.limit();
    lock.unlock();
    const std::optional<size_t> released = trim(excess);
    lock.lock();
    // What is left lies beside live blocks, and only a free can change that.
    if (!all || released != 0) note_idle();
  }
  return watch_.due();
}

void PinnedHeap::empty_cache() {
  follow_graphs();
  retire_passed();
  trim(kAll);
}

void PinnedHeap::set_idle_limit(size_t bytes) {
  std::lock_guard lock(mutex_);
  watch_ = IdleWatch(bytes);
  note_idle();
}

PinnedStats PinnedHeap::stats() {
  std::lock_guard lock(mutex_);
  return stats_;
}

void PinnedHeap::reset_peaks() {
  std::lock_guard lock(mutex_);
  stats_.reset_peaks();
}

void PinnedHeap::reset_accumulated() {
  std::lock_guard lock(mutex_);
  stats_.reset_accumulated();
}

void PinnedHeap::stop_threads() {
  for (TimerThread* thread : {&retirer_, &trimmer_}) thread->stop(TimerThread::kPatienceAtExit);
}

void PinnedHeap::validate() {
  std::lock_guard lock(mutex_);
  for (const Pool& pool : pools_) pool.validate();
}

}  // namespace ipcrc
