// The runtime's memory calls, each on the driver's.
#include <bit>

#include "memory.h"
#include "runtime.h"

namespace standin {
extern "C" {

cudaError_t cudaMalloc(void** start, size_t size) {
  *start = nullptr;
  return in_context([&] {
    return size == 0 ? CUDA_SUCCESS : cuMemAlloc(reinterpret_cast<CUdeviceptr*>(start), size);
  });
}

cudaError_t cudaFree(void* start) {
  return in_context([&] { return cuMemFree(address_of(start)); });
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  return in_context([&] { return cuMemGetInfo(free, total); });
}

cudaError_t cudaHostAlloc(void** memory, size_t size, unsigned flags) {
  return in_context([&] { return cuMemHostAlloc(memory, size, flags); });
}

cudaError_t cudaMallocHost(void** memory, size_t size) {
  return cudaHostAlloc(memory, size, 0);
}

cudaError_t cudaFreeHost(void* memory) {
  return in_context([&] { return cuMemFreeHost(memory); });
}

cudaError_t cudaHostRegister(void* memory, size_t size, unsigned flags) {
  return in_context([&] { return cuMemHostRegister(memory, size, flags); });
}

cudaError_t cudaHostUnregister(void* memory) {
  return in_context([&] { return cuMemHostUnregister(memory); });
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  return runtime_call([&] {
    *attributes = {};
    attributes->device = cudaInvalidDeviceId;
    const CUdeviceptr address = address_of(pointer);
    // The two name host and device memory alike, and pageable memory is left as unregistered.
    cuPointerGetAttribute(&attributes->type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, address);
    cuPointerGetAttribute(&attributes->device, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, address);
    cuPointerGetAttribute(&attributes->devicePointer, CU_POINTER_ATTRIBUTE_DEVICE_POINTER, address);
    if (attributes->type != cudaMemoryTypeDevice)
      attributes->hostPointer = const_cast<void*>(pointer);
    return CUDA_SUCCESS;
  });
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t size, cudaMemcpyKind) {
  return in_context([&] { return cuMemcpy(address_of(to), address_of(from), size); });
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind,
                            cudaStream_t stream) {
  return in_context([&] { return cuMemcpyAsync(address_of(to), address_of(from), size, stream); });
}

cudaError_t cudaMemcpyPeerAsync(void* to, int to_device, const void* from, int from_device,
                                size_t size, cudaStream_t stream) {
  return in_context([&] {
    CUcontext target, source;
    if (cuDevicePrimaryCtxRetain(&target, to_device) ||
        cuDevicePrimaryCtxRetain(&source, from_device)) {
      return CUDA_ERROR_INVALID_DEVICE;
    }
    return cuMemcpyPeerAsync(address_of(to), target, address_of(from), source, size, stream);
  });
}

cudaError_t cudaMemsetAsync(void* start, int value, size_t size, cudaStream_t stream) {
  return in_context([&] { return cuMemsetD8Async(address_of(start), value, size, stream); });
}

cudaError_t cudaMemset(void* start, int value, size_t size) {
  return cudaMemsetAsync(start, value, size, nullptr);
}

cudaError_t cudaIpcGetMemHandle(cudaIpcMemHandle_t* handle, void* start) {
  return in_context([&] {
    return cuIpcGetMemHandle(reinterpret_cast<CUipcMemHandle*>(handle), address_of(start));
  });
}

cudaError_t cudaIpcOpenMemHandle(void** start, cudaIpcMemHandle_t handle, unsigned flags) {
  return in_context([&] {
    return cuIpcOpenMemHandle(reinterpret_cast<CUdeviceptr*>(start),
                              std::bit_cast<CUipcMemHandle>(handle), flags);
  });
}

cudaError_t cudaIpcCloseMemHandle(void* start) {
  return in_context([&] { return cuIpcCloseMemHandle(address_of(start)); });
}

}  // extern "C"
}  // namespace standin
