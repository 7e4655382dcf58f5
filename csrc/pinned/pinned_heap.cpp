#include "pinned/pinned_heap.h"

#include <algorithm>

namespace ipcrc {
namespace {

// Frees and misses retire blocks too, so the thread only has to see to the last ones.
constexpr Duration kRetireStep = std::chrono::milliseconds(5);
// Part of an extent can't be released, so a block is not cut from one that is this much larger.
constexpr size_t kMostPinnedByOneBlock = 64;

Request splitting_any(Request request) {
  request.largest_split = SIZE_MAX;
  return request;
}

}  // namespace

PinnedHeap::PinnedHeap(Driver& gpu, CaptureRecord& captures, Journal& journal, PoolsOf pools_of)
    : pools_of_(std::move(pools_of)),
      fences_(captures),
      memory_(addresses_, gpu.streams()),
      heap_(addresses_, memory_, ExtentPolicy::for_pinned(), fences_, journal, nullptr),
      trimmer_("ipcrc-unpin", [this] { return trim_excess(); }),
      retirer_("ipcrc-pinned",
               [this] { return retire_passed() ? Clock::now() + kRetireStep : kNever; }) {
  note_device(gpu);
}

Address PinnedHeap::allocate(size_t bytes, std::optional<Stream> current) {
  if (bytes > FreeLists::kLargestSize) {
    throw OutOfPinnedMemory("Host out of memory. Tried to pin " + format_size(bytes) +
                            ", which no machine has. Check the tensor's size.");
  }
  const bool large = size_class_of(bytes) == SizeClass::kLarge;
  // Large buffers start on a page, as programs that read files straight into them expect.
  const size_t size = round_up(bytes, large ? heap_.supply().granularity() : kBlockAlignment);
  const std::optional<Graph> graph = current ? graph_of(*current) : std::nullopt;
  if (const Address reused = graph ? graph_blocks_.reuse_temporary(size, *graph) : 0) return reused;

  Request request = heap_.request_for(large ? size : bytes, kNoStream);
  if (large) request.largest_split = kMostPinnedByOneBlock * (size + 1) - 1;
  Address address = heap_.search(request, /*polls=*/false);
  if (address == 0) address = allocate_slowly(request, graph.has_value());
  if (graph) graph_blocks_.add({address, size}, *graph, /*copied=*/false);
  note_idle();
  return address;
}

Address PinnedHeap::allocate_slowly(const Request& request, bool in_capture) {
  // Foreign captures and those that fail end unannounced.
  if (!in_capture) follow_graphs();
  std::string obstacle;
  if (const Address address = heap_.search(request)) return address;
  if (const Address address = grow(request, obstacle)) return address;
  if (const Address address = heap_.search(splitting_any(request))) return address;

  if (request.bytes <= memory_.capacity().total) {
    if (Pauses pauses; wait_for_devices(pauses)) retire_passed();
    if (const Address address = heap_.search(splitting_any(request))) return address;
    trim(kAll);
    if (const Address address = grow(request, obstacle)) return address;
  }
  const PinnedStats now = stats();
  throw OutOfPinnedMemory(
      "Host out of memory. Tried to pin " + format_size(request.bytes) + ", and " + obstacle +
      ". This process has pinned " + format_size(now.reserved_bytes.current) + ", with " +
      format_size(now.live_bytes.current) + " in live tensors. Pin less, or give it more memory.");
}

Address PinnedHeap::grow(const Request& request, std::string& obstacle) {
  std::lock_guard pinning(pinning_mutex_);
  const Time began = Clock::now();
  try {
    if (const Address address = heap_.grow(request)) {
      std::lock_guard lock(watch_mutex_);
      watch_.grew_for(request.bytes, began);
      return address;
    }
  } catch (const std::runtime_error& error) {
    obstacle = error.what();
    return 0;
  }
  const Capacity left = memory_.capacity();
  obstacle = memory_.has_room_for(std::max(request.bytes, kHugePage))
                 ? "its addresses have run out (is `ulimit -v` set?)"
                 : "only " + format_size(left.free) + " is available of " + format_size(left.total);
  return 0;
}

void PinnedHeap::note_device(Driver& gpu) {
  std::atomic<Driver*>& entry = devices_[gpu.index()];
  if (entry.load(std::memory_order_relaxed) == nullptr)
    entry.store(&gpu, std::memory_order_release);
}

std::optional<PinnedHeap::Graph> PinnedHeap::graph_of(Stream stream) {
  const Streams::CaptureId capture = stream.driver->streams()->capture_of(stream.handle);
  if (capture == Streams::kNoCapture) return std::nullopt;
  PrivatePools& pools = pools_of_(*stream.driver);
  const PoolId id = pools.graph_of(stream.handle);
  if (id == kDefaultPool) return std::nullopt;
  pools.captures().follow_graph(stream.handle, capture);
  note_device(*stream.driver);
  return Graph{&pools, id, capture};
}

bool PinnedHeap::record_stream(Address address, Stream stream) {
  if (Heap::of(address) != &heap_) return false;
  note_device(*stream.driver);
  if (const std::optional<Graph> graph = graph_of(stream)) {
    const std::optional<BlockView> block = Heap::view(address);
    if (block) graph_blocks_.add(block->range, *graph, /*copied=*/true);
    return block.has_value();
  }
  // The stock allocator touches the stream at the free, so the program keeps it until then.
  return Heap::record_stream(address, {stream.driver, stream.handle, true, !stream.lasts});
}

void PinnedHeap::free(Address address) {
  if (Heap::of(address) != &heap_) return;
  const Freed freed = Heap::free(address);
  if (freed.withheld) graph_blocks_.note_free(address);
  if (freed.awaits_streams) retirer_.run_by(Clock::now() + kRetireStep);
  note_idle();
}

bool PinnedHeap::retire_passed() {
  const bool more = heap_.finish_waiting();
  note_idle();
  return more;
}

void PinnedHeap::follow_graphs() {
  graph_blocks_.follow_graphs();
  heap_.resume_after_capture();
  if (retire_passed()) retirer_.run_by(Clock::now() + kRetireStep);
}

bool PinnedHeap::wait_for_devices(Pauses& pauses, bool in_background) {
  std::vector<Streams*> paused;
  for (const auto& entry : devices_) {
    Driver* gpu = entry.load(std::memory_order_acquire);
    if (gpu == nullptr) continue;
    if (!pauses.emplace_back(fences_.captures().of(*gpu).try_pause())) return false;
    paused.push_back(gpu->streams());
  }
  graph_blocks_.free_leftovers_after([&] {
    for (Streams* streams : paused) {
      in_background ? streams->synchronize() : streams->synchronize_beside_captures();
    }
  });
  return true;
}

size_t PinnedHeap::idle_bytes() {
  Statistics& counts = heap_.statistics();
  const int64_t idle = counts.current(Gauge::kReservedBytes) - counts.current(Gauge::kActiveBytes);
  // Another thread may have grown the heap between the two readings.
  return std::max<int64_t>(idle, 0) + graph_blocks_.leftovers().bytes;
}

void PinnedHeap::note_idle() {
  if (idle_limit_.load(std::memory_order_relaxed) == kNoLimit) return;
  std::lock_guard lock(watch_mutex_);
  if (watch_.note(idle_bytes(), Clock::now)) trimmer_.run_by(watch_.due());
}

bool PinnedHeap::has_free_extent() {
  std::vector<Pool::FreeExtent> free;
  heap_.for_each_pool([&](const Pool& pool) { pool.list_free_extents(free); });
  return !free.empty();
}

std::optional<size_t> PinnedHeap::trim(size_t bytes) {
  std::lock_guard trimming(trimming_mutex_);
  if (graph_blocks_.leftovers().count == 0 && !has_free_extent()) return 0;
  // Unpinning would wait too, but it holds up every launch while it does.
  Pauses pauses;
  if (!wait_for_devices(pauses, bytes != kAll)) return std::nullopt;
  retire_passed();

  size_t released = 0;
  // The program may have a use for some by now.
  while (released < bytes &&
         (bytes == kAll || idle_bytes() > idle_limit_.load(std::memory_order_relaxed))) {
    const size_t size = heap_.release_extent_of_no_stream();
    if (size == 0) break;
    released += size;
    if (std::lock_guard lock(watch_mutex_); bytes != kAll) watch_.trimmed(size, Clock::now());
    note_idle();
  }
  return released;
}

Time PinnedHeap::trim_excess() {
  std::unique_lock lock(watch_mutex_);
  const size_t idle = idle_bytes();
  if (const size_t excess = watch_.take_excess(Clock::now())) {
    const bool all = excess == idle - watch_.limit();
    lock.unlock();
    // If nothing could go, what is idle lies beside live blocks, and only a free can change that.
    if (trim(excess) != 0 || !all) note_idle();
    lock.lock();
  }
  return watch_.due();
}

void PinnedHeap::empty_cache() {
  follow_graphs();
  trim(kAll);
}

void PinnedHeap::set_idle_limit(size_t bytes) {
  {
    std::lock_guard lock(watch_mutex_);
    watch_ = IdleWatch(bytes);
    idle_limit_.store(bytes, std::memory_order_relaxed);
  }
  note_idle();
}

PinnedStats PinnedHeap::stats() {
  const Readings readings = heap_.statistics().read();
  // The heap still keeps the leftovers, but the program has no more to do with them.
  const GraphBlocks::Leftovers leftovers = graph_blocks_.leftovers();
  const auto less = [](Reading reading, size_t amount) {
    const int64_t fewer = std::min<int64_t>(amount, reading.current);
    return Reading{reading.current - fewer, reading.peak, reading.raised, reading.lowered + fewer};
  };
  // The heap stops counting an extent before it is unpinned, which takes a while.
  Reading reserved = readings(Gauge::kReservedBytes);
  reserved.current = std::min<int64_t>(heap_.supply().held(), reserved.peak);
  return {memory_.timings(),
          readings(Gauge::kAllocatedBytes),
          less(readings(Gauge::kActiveBlocks), leftovers.count),
          less(readings(Gauge::kActiveBytes), leftovers.bytes),
          readings(Gauge::kExtents),
          reserved};
}

void PinnedHeap::reset_peaks() {
  heap_.statistics().reset_peaks();
  memory_.reset_extremes();
}

void PinnedHeap::reset_accumulated() {
  heap_.statistics().reset_accumulated();
  memory_.reset_totals();
}

void PinnedHeap::stop_threads() {
  for (TimerThread* thread : {&retirer_, &trimmer_}) thread->stop(TimerThread::kPatienceAtExit);
}

}  // namespace ipcrc
