// The runtime's devices and errors.
#include "runtime.h"

#include <dlfcn.h>

#include <cstring>
#include <utility>

#include "gpus.h"

namespace standin {
namespace {

thread_local cudaError_t last_error = cudaSuccess;
thread_local int chosen_device = 0;

CUresult enter_device(int device) {
  CUcontext context;
  const CUresult result = cuDevicePrimaryCtxRetain(&context, device);
  if (result != CUDA_SUCCESS) return result;
  chosen_device = device;
  return cuCtxSetCurrent(context);
}

}  // namespace

cudaError_t runtime_call(const std::function<CUresult()>& body) {
  CUresult result = cuInit(0);
  if (result == CUDA_SUCCESS) result = body();
  const auto error = static_cast<cudaError_t>(result);
  if (error != cudaSuccess && error != cudaErrorNotReady) last_error = error;
  return error;
}

cudaError_t in_context(const std::function<CUresult()>& body) {
  return runtime_call([&] {
    CUdevice device;
    if (cuCtxGetDevice(&device) != CUDA_SUCCESS) enter_device(chosen_device);
    return body();
  });
}

extern "C" {

cudaError_t cudaGetLastError() {
  return std::exchange(last_error, cudaSuccess);
}

cudaError_t cudaPeekAtLastError() {
  return last_error;
}

// The real runtime is loaded behind us, and needs no driver to name an error.
CUresult cuGetErrorString(CUresult error, const char** text) {
  using Describe = const char*(int);
  const auto describe = reinterpret_cast<Describe*>(::dlsym(RTLD_DEFAULT, "cudaGetErrorString"));
  *text = describe ? describe(error) : "an error of the stand-in CUDA";
  return CUDA_SUCCESS;
}

cudaError_t cudaDriverGetVersion(int* version) {
  return static_cast<cudaError_t>(cuDriverGetVersion(version));
}

cudaError_t cudaRuntimeGetVersion(int* version) {
  return cudaDriverGetVersion(version);
}

cudaError_t cudaGetDeviceCount(int* count) {
  *count = 0;
  return runtime_call([&] { return cuDeviceGetCount(count); });
}

cudaError_t cudaGetDevice(int* device) {
  return runtime_call([&] {
    if (cuCtxGetDevice(device) != CUDA_SUCCESS) *device = chosen_device;
    return CUDA_SUCCESS;
  });
}

cudaError_t cudaSetDevice(int device) {
  return runtime_call([&] { return enter_device(device); });
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  return runtime_call([&] {
    return cuDeviceGetAttribute(value, static_cast<CUdevice_attribute>(attribute), device);
  });
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  cudaDeviceProp& p = *properties = {};
  std::strcpy(p.name, kGpuName);
  p.totalGlobalMem = gpu_bytes();
  cudaDeviceGetAttribute(&p.major, cudaDevAttrComputeCapabilityMajor, device);
  cudaDeviceGetAttribute(&p.multiProcessorCount, cudaDevAttrMultiProcessorCount, device);
  // PyTorch divides by these when it shapes a launch.
  p.warpSize = 32;
  p.maxThreadsPerBlock = p.maxThreadsDim[0] = p.maxThreadsDim[1] = 1024;
  p.maxThreadsDim[2] = 64;
  p.maxThreadsPerMultiProcessor = 2048;
  p.maxBlocksPerMultiProcessor = 32;
  p.maxGridSize[0] = INT32_MAX;
  p.maxGridSize[1] = p.maxGridSize[2] = UINT16_MAX;
  p.regsPerBlock = p.regsPerMultiprocessor = 64 << 10;
  p.sharedMemPerBlock = p.sharedMemPerBlockOptin = p.sharedMemPerMultiprocessor = 48 << 10;
  p.unifiedAddressing = p.canMapHostMemory = p.hostRegisterSupported = 1;
  return runtime_call([&] { return cuDeviceGetUuid_v2(&p.uuid, device); });
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  return runtime_call([&] { return *least = 0, *greatest = -5, CUDA_SUCCESS; });
}

cudaError_t cudaDeviceCanAccessPeer(int* can, int device, int peer) {
  return runtime_call([&] { return cuDeviceCanAccessPeer(can, device, peer); });
}

cudaError_t cudaDeviceEnablePeerAccess(int peer, unsigned flags) {
  return in_context([&] {
    CUcontext context;
    const CUresult result = cuDevicePrimaryCtxRetain(&context, peer);
    return result == CUDA_SUCCESS ? cuCtxEnablePeerAccess(context, flags) : result;
  });
}

}  // extern "C"
}  // namespace standin
