// The ways to launch a kernel or a host function, with the hooks that nvcc's code calls.
#include <atomic>
#include <mutex>
#include <unordered_map>
#include <vector>

#include "devices.h"
#include "kernels.h"
#include "runtime.h"

namespace standin {
namespace {

// Libraries register their kernels as they load, which is before cuInit, so this has its own lock.
struct KernelNames {
  std::mutex mutex;
  std::unordered_map<const void*, const char*> by_stub;
};

const char* kernel_name(const void* stub) {
  KernelNames& names = forever<KernelNames>();
  const std::lock_guard lock(names.mutex);
  return names.by_stub.contains(stub) ? names.by_stub[stub] : "an unregistered kernel";
}

CUresult launch_kernel(const void* stub, void** arguments, CUstream handle) {
  return context_call([&] {
    const auto stream = stream_of(handle);
    require(stream->device == current_device(), CUDA_ERROR_INVALID_HANDLE);
    launch(*stream, kernel_command(kernel_name(stub), arguments, stream->device));
  });
}

// Between `<<<...>>>` and the launch.
struct Configuration {
  dim3 grid, block;
  size_t shared_bytes;
  cudaStream_t stream;
};
thread_local Configuration configuration;

// What every handle of code points to.
void* no_code;

}  // namespace

extern "C" {

void** __cudaRegisterFatBinary(void*) {
  return &no_code;
}
void __cudaRegisterFatBinaryEnd(void**) {}
void __cudaUnregisterFatBinary(void**) {}
void __cudaRegisterVar() {}

void __cudaRegisterFunction(void**, const void* stub, char*, const char* name) {
  KernelNames& names = forever<KernelNames>();
  const std::lock_guard lock(names.mutex);
  names.by_stub[stub] = name;
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, cudaStream_t stream) {
  configuration = {grid, block, shared, stream};
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared,
                                       cudaStream_t* stream) {
  *grid = configuration.grid, *block = configuration.block;
  *shared = configuration.shared_bytes, *stream = configuration.stream;
  return cudaSuccess;
}

cudaError_t __cudaGetKernel(const void** kernel, const void* stub) {
  *kernel = stub;
  return cudaSuccess;
}

cudaError_t cudaLaunchKernel(const void* stub, dim3, dim3, void** arguments, size_t,
                             cudaStream_t stream) {
  return in_context([&] { return launch_kernel(stub, arguments, stream); });
}

cudaError_t __cudaLaunchKernel(const void* stub, dim3, dim3, void** arguments, size_t,
                               cudaStream_t stream) {
  return in_context([&] { return launch_kernel(stub, arguments, stream); });
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* how, const void* stub, void** arguments) {
  return in_context([&] { return launch_kernel(stub, arguments, how->stream); });
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  *attributes = {};
  attributes->maxThreadsPerBlock = 1024;
  attributes->binaryVersion = attributes->ptxVersion = 90;
  return cudaSuccess;
}

cudaError_t cudaFuncSetAttribute(const void*, cudaFuncAttribute, int) {
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int,
                                                                   size_t, unsigned) {
  *blocks = 1;
  return cudaSuccess;
}

CUresult cuModuleLoadData(CUmodule* module, const void*) {
  return context_call([&] { current_device(), *module = reinterpret_cast<CUmodule>(&no_code); });
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char*) {
  return context_call([&] { *function = reinterpret_cast<CUfunction>(module); });
}

CUresult cuLaunchKernel(CUfunction function, unsigned, unsigned, unsigned, unsigned, unsigned,
                        unsigned, unsigned, CUstream stream, void** arguments, void**) {
  return launch_kernel(function, arguments, stream);
}

CUresult cuLaunchHostFunc(CUstream handle, CUhostFn function, void* data) {
  return context_call([&] {
    launch(*stream_of(handle), [=, done = std::shared_ptr<std::atomic<bool>>()]() mutable {
      if (!done) {
        done = std::make_shared<std::atomic<bool>>();
        start_thread([=] { function(data), *done = true; });
      }
      return done->load();
    });
  });
}

}  // extern "C"
}  // namespace standin
