#include "driver/cuda_classic.h"

#include <cuda_runtime_api.h>

#include <bit>
#include <stdexcept>

#include "driver/cuda_driver.h"

namespace ipcrc {
namespace {

// Returns the call's result. A failure is not left for the program's next check to find.
template <class Call>
cudaError_t call_on(int index, Call call) {
  cudaError_t result = cudaSuccess;
  in_cuda_context(index, [&] {
    if ((result = call()) != cudaSuccess) (void)cudaGetLastError();
  });
  return result;
}

void require_success(cudaError_t result, const char* action) {
  if (result == cudaSuccess) return;
  throw std::runtime_error(std::string("torch_ipcrc could not ") + action + ": " +
                           cudaGetErrorString(result));
}

// The calls go by their ordinary symbols, so that a preloaded hook sees them.
class CudaClassicCalls final : public ClassicCalls {
 public:
  explicit CudaClassicCalls(int index) : index_(index) {}

  std::optional<Address> allocate(size_t size) override {
    void* start = nullptr;
    const cudaError_t result = call_on(index_, [&] { return cudaMalloc(&start, size); });
    if (result == cudaErrorMemoryAllocation) return std::nullopt;
    require_success(result, "allocate classic memory");
    return address_of(start);
  }

  ClassicHandle handle_of(Address start) override {
    cudaIpcMemHandle_t handle;
    require_success(
        call_on(index_, [&] { return cudaIpcGetMemHandle(&handle, pointer_at(start)); }),
        "get a handle of classic memory");
    return std::bit_cast<ClassicHandle>(handle);
  }

  Address open(const ClassicHandle& handle) override {
    void* start = nullptr;
    const auto call = [&] {
      return cudaIpcOpenMemHandle(&start, std::bit_cast<cudaIpcMemHandle_t>(handle),
                                  cudaIpcMemLazyEnablePeerAccess);
    };
    require_success(call_on(index_, call), "open classic memory");
    return address_of(start);
  }

  // These fail only once the context is broken or gone, and the memory then goes with it.
  void free(Address start) noexcept override {
    call_on(index_, [&] { return cudaFree(pointer_at(start)); });
  }
  void close(Address start) noexcept override {
    call_on(index_, [&] { return cudaIpcCloseMemHandle(pointer_at(start)); });
  }

  void let_in(int peer_index) override {
    const cudaError_t result =
        call_on(peer_index, [&] { return cudaDeviceEnablePeerAccess(index_, 0); });
    if (result != cudaErrorPeerAccessAlreadyEnabled) require_success(result, "enable peer access");
  }

 private:
  const int index_;
};

}  // namespace

std::unique_ptr<ClassicCalls> make_cuda_classic_calls(int index) {
  return std::make_unique<CudaClassicCalls>(index);
}

}  // namespace ipcrc
