// Finding the driver's functions by name.
#include <dlfcn.h>

#include <string>

#include "runtime.h"

namespace standin {
namespace {

// The newest form that we have.
void* find_function(const std::string& name) {
  static void* const self = ::dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  void* const second = ::dlsym(self, (name + "_v2").c_str());
  return second ? second : ::dlsym(self, name.c_str());
}

}  // namespace

extern "C" {

CUresult standin_unsupported() {
  return CUDA_ERROR_NOT_SUPPORTED;
}

// PyTorch links to these, so they must exist. The label avoids a clash with cuda.h's declaration.
#define STANDIN_UNSUPPORTED(name) \
  CUresult unsupported_##name() asm(#name) __attribute__((alias("standin_unsupported")));
STANDIN_UNSUPPORTED(cuFuncGetAttribute)
STANDIN_UNSUPPORTED(cuFuncSetAttribute)
STANDIN_UNSUPPORTED(cuFuncSetCacheConfig)
STANDIN_UNSUPPORTED(cuLaunchCooperativeKernel)
STANDIN_UNSUPPORTED(cuLaunchKernelEx)
STANDIN_UNSUPPORTED(cuLinkAddData_v2)
STANDIN_UNSUPPORTED(cuLinkComplete)
STANDIN_UNSUPPORTED(cuLinkCreate_v2)
STANDIN_UNSUPPORTED(cuModuleGetGlobal_v2)
STANDIN_UNSUPPORTED(cuModuleLoad)
STANDIN_UNSUPPORTED(cuModuleLoadDataEx)
STANDIN_UNSUPPORTED(cuModuleUnload)
STANDIN_UNSUPPORTED(cuOccupancyMaxActiveBlocksPerMultiprocessor)
STANDIN_UNSUPPORTED(cuTensorMapEncodeTiled)
#undef STANDIN_UNSUPPORTED

CUresult cuGetProcAddress(const char* name, void** function, int, cuuint64_t,
                          CUdriverProcAddressQueryResult* status) {
  *function = find_function(name);
  if (status)
    *status = *function ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
  return CUDA_SUCCESS;
}

// PyTorch insists on finding a list of functions that grows with each version, and calls few of
// them.
cudaError_t cudaGetDriverEntryPoint(const char* name, void** function, unsigned long long,
                                    cudaDriverEntryPointQueryResult* status) {
  return runtime_call([&] {
    *function = find_function(name);
    if (*function == nullptr) *function = reinterpret_cast<void*>(standin_unsupported);
    if (status) *status = cudaDriverEntryPointSuccess;
    return CUDA_SUCCESS;
  });
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned,
                                             unsigned long long flags,
                                             cudaDriverEntryPointQueryResult* status) {
  return cudaGetDriverEntryPoint(name, function, flags, status);
}

}  // extern "C"
}  // namespace standin
