#include "torch/allocator/platform.h"

#include "driver/cuda_driver.h"
#include "sleep/cuda_hasher.h"
#include "torch/allocator/blocks.h"
#include "torch/allocator/stock_memory.h"
#include "torch/compat/cuda_blas_tables.h"
#include "torch/devices.h"

namespace ipcrc {
namespace {

class CudaPlatform final : public HostPlatform {
 public:
  Driver* find_driver(const Uuid& device) override {
    Driver* host = HostPlatform::find_driver(device);
    return host ? host : find_cuda_driver(device);
  }
  Driver& driver_at(int index) override {
    return index == Driver::kHostIndex ? HostPlatform::driver_at(index) : cuda_driver(index);
  }

  StockAllocator* stock_allocator() override {
    StockMemory& stock = StockMemory::get();
    return stock.stock_if_started() ? &stock : nullptr;
  }
  double memory_fraction() override {
    return cca::CUDAAllocatorConfig::per_process_memory_fraction();
  }
  bool reuses_recorded_blocks() override {
    return cca::CUDAAllocatorConfig::graph_capture_record_stream_reuse();
  }
  void free_caches(Heap&, bool) override {
    auto* callbacks = c10::FreeCudaMemoryCallbacksRegistry();
    for (const std::string& name : callbacks->Keys()) callbacks->Create(name)->Execute();
  }

  std::unique_ptr<Hasher> make_hasher(Driver& driver) override {
    return driver.streams() ? make_cuda_hasher(driver) : HostPlatform::make_hasher(driver);
  }
  // The cuBLAS workspaces that are left to PyTorch, as ordinary blocks.
  std::vector<Address> blocks_of_all_regions() override {
    if (!pytorch_caches_workspaces() || !blas_tables_check.passes()) return {};
    return list_blas_workspaces(&free_cuda);
  }
};

Streams::Current current_stream_in_torch(int index) {
  const auto stream = c10::cuda::getCurrentCUDAStream(static_cast<c10::DeviceIndex>(index));
  return {stream.stream(), is_pytorchs_own(stream)};
}

}  // namespace

std::unique_ptr<Platform> make_cuda_platform() {
  set_current_stream_source(&current_stream_in_torch);
  return std::make_unique<CudaPlatform>();
}

}  // namespace ipcrc
