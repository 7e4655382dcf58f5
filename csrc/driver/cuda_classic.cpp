#include "driver/cuda_classic.h"

#include <cuda_runtime_api.h>

#include <bit>
#include <stdexcept>

namespace ipcrc {
namespace {

void require_success(cudaError_t result, const char* action) {
  if (result == cudaSuccess) return;
  throw std::runtime_error(std::string("torch_ipcrc could not ") + action + ": " +
                           cudaGetErrorString(result));
}

// The calls go by their ordinary symbols, so that a preloaded hook sees them.
class CudaClassicCalls final : public ClassicCalls {
 public:
  CudaClassicCalls(int index, InContext in_context) : index_(index), in_context_(in_context) {}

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
  // Returns the call's result. A failure is not left for the program's next check to find.
  cudaError_t call_on(int index, const std::function<cudaError_t()>& call) const {
    cudaError_t result = cudaSuccess;
    in_context_(index, [&] {
      if ((result = call()) != cudaSuccess) (void)cudaGetLastError();
    });
    return result;
  }

  const int index_;
  const InContext in_context_;
};

}  // namespace

std::unique_ptr<ClassicCalls> make_cuda_classic_calls(int index, InContext in_context) {
  return std::make_unique<CudaClassicCalls>(index, in_context);
}

}  // namespace ipcrc
