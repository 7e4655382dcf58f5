#include "torch/process.h"

#include <pthread.h>

#include "driver/host_driver.h"
#include "ipc/holder/imports.h"

#ifdef IPCRC_WITH_CUDA
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAStream.h>

#include "driver/cuda_driver.h"
#include "torch/allocator/stock_memory.h"
#include "torch/allocator/workspaces.h"
#endif

namespace ipcrc {
namespace {

class TorchPlatform final : public Platform {
 public:
  Driver* find_driver(const Uuid& device) override {
    if (device == host_.uuid()) return &host_;
#ifdef IPCRC_WITH_CUDA
    return find_cuda_driver(device);
#else
    return nullptr;
#endif
  }

  Driver& driver_at(int index) override {
    if (index == Driver::kHostIndex) return host_;
#ifdef IPCRC_WITH_CUDA
    return cuda_driver(index);
#else
    throw std::invalid_argument("this build of torch has no CUDA. Use device=\"cpu\".");
#endif
  }

  Stream current_stream(Driver& driver) override {
#ifdef IPCRC_WITH_CUDA
    if (&driver != &host_) {
      const auto stream = c10::cuda::getCurrentCUDAStream(device_of(driver).index());
      return {&driver, stream.stream(), is_pytorchs_own(stream)};
    }
#endif
    return {&driver, nullptr};
  }

  void free_caches([[maybe_unused]] Heap& heap, [[maybe_unused]] bool urgent) override {
#ifdef IPCRC_WITH_CUDA
    if (&heap.driver() == &host_) return;
    StockMemory::get().make_room(heap, urgent);
    give_up_idle_workspaces(heap, urgent);
    auto* callbacks = c10::FreeCudaMemoryCallbacksRegistry();
    for (const std::string& name : callbacks->Keys()) callbacks->Create(name)->Execute();
#endif
  }

 private:
  HostDriver host_;
};

struct Runtime {
  explicit Runtime(const Settings& settings) : node(platform, settings) {}

  TorchPlatform platform;
  Node node;
};

const Settings* runtime_settings = nullptr;
std::atomic<Runtime*> current_runtime = nullptr;

// The child shares its parent's extents and has none of its threads. It leaks the parent's node,
// so that it releases nothing of the parent's, and makes its own when it needs one.
void start_afresh_after_fork() {
  if (current_runtime.exchange(nullptr, std::memory_order_relaxed) == nullptr) return;
  Descriptor::close_all_after_fork();
  Imports::reset_budget_after_fork();
  Arena::forget_all_after_fork();
}

Runtime& runtime() {
  // Acquire: pairs with the exchange below. There is no lock that a fork could catch held.
  Runtime* existing = current_runtime.load(std::memory_order_acquire);
  if (existing != nullptr) return *existing;
  auto made = std::make_unique<Runtime>(*runtime_settings);
  const bool first =
      current_runtime.compare_exchange_strong(existing, made.get(), std::memory_order_acq_rel);
  return first ? *made.release() : *existing;
}

}  // namespace

void configure(Settings settings) {
  if (runtime_settings == nullptr) ::pthread_atfork(nullptr, nullptr, start_afresh_after_fork);
#ifdef IPCRC_WITH_CUDA
  set_current_stream_source([](int index) -> StreamHandle {
    return c10::cuda::getCurrentCUDAStream(static_cast<c10::DeviceIndex>(index)).stream();
  });
#endif
  runtime_settings = new Settings(std::move(settings));
}

Node& node() {
  return runtime().node;
}

Node* node_if_made() {
  Runtime* existing = current_runtime.load(std::memory_order_acquire);
  return existing ? &existing->node : nullptr;
}

void empty_cache(PoolId only) {
  Node* existing = node_if_made();
  if (existing == nullptr) return;
#ifdef IPCRC_WITH_CUDA
  if (Workspaces* workspaces = workspaces_if_any(); workspaces && only == kDefaultPool) {
    for (int device = 0; device < c10::cuda::device_count(); ++device) {
      if (Heap* heap = existing->find_heap(device))
        workspaces->empty_cache(*heap, calling_thread());
    }
  }
#endif
  existing->empty_cache(only);
}

Driver& driver_at(int index) {
  return runtime().platform.driver_at(index);
}

c10::Device device_of(const Driver& driver) {
  if (driver.index() == Driver::kHostIndex) return c10::kCPU;
  return {c10::kCUDA, static_cast<c10::DeviceIndex>(driver.index())};
}

int index_of(c10::Device device) {
  return device.is_cpu() ? Driver::kHostIndex : device.index();
}

}  // namespace ipcrc
