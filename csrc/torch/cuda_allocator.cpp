#include "torch/cuda_allocator.h"

#include <torch/csrc/cuda/CUDAPluggableAllocator.h>

#include "torch/runtime.h"
#include "torch/versions.h"

namespace ipcrc {
namespace {

c10::DeviceIndex current_device() {
  c10::DeviceIndex device = 0;
  C10_CUDA_CHECK(c10::cuda::GetDevice(&device));
  return device;
}

void copy_gauge(const Readings& readings, Gauge gauge, c10::CachingAllocator::StatArray& to) {
  for (size_t scope = 0; scope < kScopes; ++scope) {
    const Reading& reading = readings(gauge, static_cast<Scope>(scope));
    to[scope] = {reading.current, reading.peak, reading.raised, reading.lowered};
  }
}

class CudaAllocator final : public torch::cuda::CUDAPluggableAllocator::CUDAPluggableAllocator {
 public:
  CudaAllocator() : CUDAPluggableAllocator(nullptr, nullptr) {
    // The settings are parsed at first use, and `backend:` must then name the allocator in charge.
    cca::CUDAAllocatorConfig::instance();
  }

  std::string name() override { return "ipcrc"; }

  // change_current_allocator() only stores a pointer, so the installing is finished here.
  void init(int) override {
    c10::SetAllocator(c10::kCUDA, this);
    initialized_ = true;
  }

  c10::DataPtr allocate(size_t size) override {
    const c10::DeviceIndex device = current_device();
    void* data = allocate_on(device, size, c10::cuda::getCurrentCUDAStream(device));
    return {data, data, &free_block, {c10::kCUDA, device}};
  }

  void* raw_alloc(size_t size) override {
    const c10::DeviceIndex device = current_device();
    return allocate_on(device, size, c10::cuda::getCurrentCUDAStream(device));
  }

  void* raw_alloc_with_stream(size_t size, cudaStream_t stream) override {
    return allocate_on(current_device(), size, stream);
  }

  c10::DeleterFnPtr raw_deleter() const override { return &free_block; }

  void raw_delete(void* pointer) override {
    TORCH_CHECK(pointer == nullptr || Heap::free(address_of(pointer)),
                "invalid device pointer: ", pointer,
                " is not the start of a live block. Free each allocation once.");
  }

  void recordStream(const c10::DataPtr& data, c10::cuda::CUDAStream stream) override {
    record_stream_if_ours(data, stream);
  }

  void emptyCache(c10::MempoolId_t pool) override {
    if (Node* node = node_if_made()) node->empty_cache(pool);
  }

  double getMemoryFraction(c10::DeviceIndex device) override {
    const Supply& supply = cuda_heap(device).supply();
    return static_cast<double>(supply.limit()) / static_cast<double>(supply.total());
  }

  void setMemoryFraction(double fraction, c10::DeviceIndex device) override {
    TORCH_CHECK(fraction >= 0 && fraction <= 1, "invalid fraction: ", fraction,
                ". Give one from 0 to 1.");
    Supply& supply = cuda_heap(device).supply();
    supply.set_limit(static_cast<size_t>(fraction * static_cast<double>(supply.total())));
  }

  void cacheInfo(c10::DeviceIndex device, size_t* largest) override {
    Heap& heap = cuda_heap(device);
    if (*largest == 0) *largest = heap.driver().capacity().free;
    *largest = std::max(*largest, heap.largest_free(c10::cuda::getCurrentCUDAStream(device)));
  }

  cca::DeviceStats getDeviceStats(c10::DeviceIndex device) override {
    cca::DeviceStats stats;
    stats.max_split_size = -1;
    Heap* heap = heap_if_used(device);
    if (heap == nullptr) return stats;
    node().catch_up();
    heap->finish_waiting();
    const Readings readings = heap->statistics().read();
    copy_gauge(readings, Gauge::kAllocatedBlocks, stats.allocation);
    copy_gauge(readings, Gauge::kAllocatedBytes, stats.allocated_bytes);
    copy_gauge(readings, Gauge::kActiveBlocks, stats.active);
    copy_gauge(readings, Gauge::kActiveBytes, stats.active_bytes);
    copy_gauge(readings, Gauge::kRequestedBytes, stats.requested_bytes);
    copy_gauge(readings, Gauge::kExtents, stats.segment);
    copy_gauge(readings, Gauge::kReservedBytes, stats.reserved_bytes);
    stats.num_alloc_retries = readings.retries;
    stats.num_ooms = readings.failures;
    stats.num_sync_all_streams = readings.synchronizations;
    stats.num_device_alloc = readings(Gauge::kExtents).raised;
    stats.num_device_free = readings(Gauge::kExtents).lowered;
    return stats;
  }

  void resetAccumulatedStats(c10::DeviceIndex device) override {
    if (Heap* heap = heap_if_used(device)) heap->statistics().reset_accumulated();
  }

  void resetPeakStats(c10::DeviceIndex device) override {
    if (Heap* heap = heap_if_used(device)) heap->statistics().reset_peaks();
  }

  void beginAllocateToPool(c10::DeviceIndex device, c10::MempoolId_t pool,
                           std::function<bool(cudaStream_t)> filter) override {
    begin_route(device, pool, std::move(filter));
  }

  void endAllocateToPool(c10::DeviceIndex device, c10::MempoolId_t pool) override {
    TORCH_CHECK(end_route(device, pool), "allocations are not going to this pool now");
  }

  void releasePool(c10::DeviceIndex device, c10::MempoolId_t pool) override {
    release_pool(device, pool);
  }

  void enablePeerAccess(c10::DeviceIndex device, c10::DeviceIndex home) override {
    CUDAPluggableAllocator::enablePeerAccess(device, home);
    node().enable_peer_access(driver_at(home), driver_at(device));
  }

  cudaError_t memcpyAsync(void* to, int to_device, const void* from, int from_device, size_t size,
                          cudaStream_t stream, bool peer_access) override {
    // Without peer access, only the peer form can copy mapped memory between devices.
    if (to_device != from_device && !peer_access) {
      return cudaMemcpyPeerAsync(to, to_device, from, from_device, size, stream);
    }
    return cudaMemcpyAsync(to, from, size, cudaMemcpyDeviceToDevice, stream);
  }

 private:
  // Reading statistics must not create a context on a device that is otherwise unused.
  static Heap* heap_if_used(c10::DeviceIndex device) {
    return node().find_heap(driver_at(device).index());
  }

  static void* allocate_on(c10::DeviceIndex device, size_t size, cudaStream_t stream) {
    if (size == 0) return nullptr;
    try {
      return pointer_at(cuda_heap(device).allocate(size, stream));
    } catch (const OutOfMemory& error) {
      C10_THROW_ERROR(OutOfMemoryError, error.what());
    }
  }
};

}  // namespace

const std::shared_ptr<cca::CUDAAllocator>& cuda_allocator() {
  static const auto* const allocator = new std::shared_ptr<cca::CUDAAllocator>(new CudaAllocator);
  return *allocator;
}

bool is_installed() {
  return cca::get() == cuda_allocator().get();
}

bool can_install() {
  return !cca::get()->initialized();
}

Heap& cuda_heap(c10::DeviceIndex device) {
  if (Heap* heap = node().find_heap(device)) return *heap;
  // Programs allocate a tensor in order to have a current context for their own driver calls.
  if (device == current_device()) C10_CUDA_CHECK(c10::cuda::SetDevice(device, /*force=*/true));
  return node().heap(driver_at(device));
}

bool record_stream_if_ours(const c10::DataPtr& data, c10::cuda::CUDAStream stream) {
  const Address address = address_of(data.get());
  const Stream used{&driver_at(stream.device_index()), stream.stream()};
  if (data.get_deleter() == &free_block) {
    Heap::record_stream(address, used);
    return true;
  }
  // By address, so that it reaches a block that has been wrapped anew, as DLPack does.
  if (!node().can_send({address, 1})) return false;
  node().record_stream(address, used);
  return true;
}

void begin_route(c10::DeviceIndex device, PoolId pool, std::function<bool(cudaStream_t)> filter) {
  cuda_heap(device).private_pools().begin_route(pool,
                                                [filter = std::move(filter)](StreamHandle stream) {
                                                  return filter(static_cast<cudaStream_t>(stream));
                                                });
}

bool end_route(c10::DeviceIndex device, PoolId pool) {
  const bool ended = cuda_heap(device).private_pools().end_route(pool);
  node().capture_ended();
  return ended;
}

void release_pool(c10::DeviceIndex device, PoolId pool) {
  if (Heap* heap = node().find_heap(device)) heap->private_pools().release(pool);
}

}  // namespace ipcrc
