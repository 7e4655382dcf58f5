#include "torch/allocator/blocks.h"

#include "driver/cuda_driver.h"
#include "os/mutex.h"
#include "runtime/allocate.h"
#include "runtime/graphs.h"
#include "runtime/reclaim.h"
#include "torch/allocator/history.h"
#include "torch/allocator/stock_memory.h"
#include "torch/allocator/uncached.h"
#include "torch/compat/cuda_fields.h"
#include "torch/compat/cuda_tracing.h"
#include "torch/devices.h"

namespace ipcrc {
namespace {

struct Observers {
  LeafMutex mutex;
  std::vector<cca::OutOfMemoryObserver> always, if_over_limit;
};

Observers& observers() {
  static Observers* const all = new Observers;
  return *all;
}

bool anyone_watches() {
  return is_sanitizer_active() || c10::memoryProfilingEnabled();
}

// `change` is the block's size, and negative for a free.
[[gnu::noinline]] void tell_watchers(Heap& heap, void* block, int64_t change) {
  tell_sanitizer(address_of(block), /*allocated=*/change > 0);
  if (!c10::memoryProfilingEnabled()) return;
  Statistics& statistics = heap.statistics();
  c10::reportMemoryUsageToProfiler(block, change, statistics.current(Gauge::kAllocatedBytes),
                                   statistics.current(Gauge::kReservedBytes),
                                   device_of(heap.driver()));
}

[[gnu::noinline]] void announce(Heap& heap, Address block) {
  // The stock allocator tells of its own blocks.
  if (const auto ours = Heap::view(block)) {
    tell_watchers(heap, pointer_at(block), static_cast<int64_t>(ours->range.size));
  }
}

void* announced(Heap& heap, Address block) {
  if (anyone_watches()) [[unlikely]] {
    announce(heap, block);
  }
  return pointer_at(block);
}

[[noreturn]] void raise_out_of_memory(Heap& heap, size_t size, cudaStream_t stream,
                                      const OutOfMemory& error) {
  const c10::Device device = device_of(heap.driver());
  History& history = History::get();
  history.add(cca::TraceEntry::OOM, device.index(), {error.capacity.free, size}, stream,
              heap.private_pools().route(stream).id,
              history.capture_stack(Tracer::Occasion::kAllocate));
  c10::reportOutOfMemoryToProfiler(static_cast<int64_t>(size), error.allocated, error.reserved,
                                   device);

  // Copies, since an observer runs Python, and may allocate.
  std::unique_lock lock(observers().mutex);
  const auto always = observers().always, if_over_limit = observers().if_over_limit;
  lock.unlock();
  const Supply& supply = heap.supply();
  for (const auto& observer : always) {
    observer(device.index(), size, supply.limit(), error.capacity.free);
  }
  if (reports_rejections() && !supply.allows(size)) {
    for (const auto& observer : if_over_limit) {
      observer(device.index(), size, error.reserved, supply.total());
    }
  }
  std::string message = error.what();
  if (const size_t margin = supply.margin()) {
    message += " torch_memory_saver's memory_margin_bytes keeps " + format_size(margin) + " free.";
  }
  C10_THROW_ERROR(OutOfMemoryError, message);
}

}  // namespace

c10::DeviceIndex allocating_device() {
  // Asking is a large part of an allocation, and many processes see only one GPU.
  c10::DeviceIndex device = 0;
  static const bool several = c10::cuda::device_count() != 1;
  if (several) C10_CUDA_CHECK(c10::cuda::GetDevice(&device));
  // cudaMalloc would make the device's context current, and programs count on that for their own
  // driver calls. Without one, asking for the device also takes microseconds, under a global lock.
  thread_local bool first = true;
  if (std::exchange(first, false) && !thread_has_cuda_context()) {
    C10_CUDA_CHECK(c10::cuda::SetDevice(device, /*force=*/true));
  }
  return device;
}

Heap& cuda_heap(c10::DeviceIndex device) {
  Heap* heap = runtime().find_heap(device);
  return heap ? *heap : runtime().heap(driver_at(device));
}

bool is_in_host_heap(const void* pointer) {
  const Heap* heap = Heap::of(address_of(pointer));
  return heap != nullptr && heap->driver().index() == Driver::kHostIndex;
}

std::optional<BlockView> cuda_block_around(const void* pointer) {
  return is_in_host_heap(pointer) ? std::nullopt : Heap::view(address_of(pointer));
}

void* allocate_cuda(c10::DeviceIndex device, size_t size, cudaStream_t stream, Placement placement,
                    const Region& region) {
  if (size == 0) return nullptr;
  Runtime& all = runtime();
  Heap* found = all.find_heap(device);
  Heap& heap = found ? *found : cuda_heap(device);
  try {
    return announced(heap, allocate(all, heap, size, stream, placement, region));
  } catch (const OutOfMemory& error) {
    raise_out_of_memory(heap, size, stream, error);
  }
}

void* allocate_cuda_at(c10::DeviceIndex device, void* address, size_t size, cudaStream_t stream) {
  if (size == 0) return nullptr;
  Heap& heap = cuda_heap(device);
  // Nothing would order it after another stream's use, or keep it from a graph's replay.
  const Pool* pool = PoolArena::pool_at(address_of(address));
  TORCH_CHECK(
      Heap::of(address_of(address)) == &heap && pool->parent().stream().handle == stream &&
          pool->id() == heap.private_pools().route(stream).id,
      address,
      " is not in the pool that this stream allocates from now. Use the stream and "
      "the pool that it was allocated in, and a MemPool if other streams allocate meanwhile.");
  return announced(heap,
                   heap.allocate_at({address_of(address), round_up(size, kBlockAlignment)}, size));
}

void free_cuda_or_throw(void* pointer) {
  const Address address = address_of(pointer);
  // Found first, since the arena may go once the block is free.
  Heap* watched = anyone_watches() ? Heap::of(address) : nullptr;
  if (const size_t size = Heap::free(address).size) {
    if (watched != nullptr) tell_watchers(*watched, pointer, -static_cast<int64_t>(size));
    return;
  }
  if (pointer == nullptr || free_if_uncached(pointer)) return;
  cca::CUDAAllocator* stock = StockMemory::get().stock_if_started();
  TORCH_CHECK(stock != nullptr && Heap::of(address) == nullptr, "invalid device pointer: ", pointer,
              " is not the start of a live block. Free each allocation once.");
  stock->raw_delete(pointer);
}

void free_cuda(void* pointer) noexcept {
  try {
    free_cuda_or_throw(pointer);
  } catch (...) {
    // The block is a forked child's inheritance, or the device is broken or going away. It is never
    // reused, which is safe.
  }
}

void begin_route(c10::DeviceIndex device, PoolId pool, std::function<bool(cudaStream_t)> filter) {
  begin_route(runtime(), cuda_heap(device), pool,
              [filter = std::move(filter)](StreamHandle stream) {
                return filter(static_cast<cudaStream_t>(stream));
              });
}

bool end_route(c10::DeviceIndex device, PoolId pool) {
  return end_route(runtime(), cuda_heap(device), pool);
}

void release_pool(c10::DeviceIndex device, PoolId pool) {
  if (Heap* heap = runtime().find_heap(device)) release_pool(runtime(), *heap, pool);
}

void empty_cache(PoolId only) {
  if (Runtime* made = find_runtime()) empty_cache(*made, only);
}

cudaError_t copy_mapped(void* to, int to_device, const void* from, int from_device, size_t size,
                        cudaStream_t stream, bool peer_access) {
  if (to_device != from_device && !peer_access) {
    return cudaMemcpyPeerAsync(to, to_device, from, from_device, size, stream);
  }
  return cudaMemcpyAsync(to, from, size, cudaMemcpyDeviceToDevice, stream);
}

bool record_stream_if_ours(const c10::DataPtr& data, c10::cuda::CUDAStream stream) {
  const Address address = address_of(data.get());
  const Stream used{&driver_at(stream.device_index()), stream.stream()};
  // An extension may have wrapped it unheard.
  if (!is_pytorchs_own(stream)) runtime().progress().note_use(used);
  if (data.get_deleter() == &free_cuda && Heap::of(address) != nullptr) {
    Heap::record_stream(address, used);
    return true;
  }
  // By address, so that it reaches a block that has been wrapped anew, as DLPack does.
  if (!runtime().can_send({address, 1})) return false;
  // The stock allocator ignores this for a received tensor, so the stream need not last.
  runtime().record_stream(address, {used.driver, used.handle, is_pytorchs_own(stream)});
  return true;
}

void add_out_of_memory_observer(cca::OutOfMemoryObserver observer, bool if_over_limit) {
  std::lock_guard lock(observers().mutex);
  (if_over_limit ? observers().if_over_limit : observers().always).push_back(std::move(observer));
}

}  // namespace ipcrc
