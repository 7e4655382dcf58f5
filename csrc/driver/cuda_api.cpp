#include "driver/cuda_api.h"

#include <dlfcn.h>

#include <stdexcept>
#include <string>

namespace ipcrc {
namespace {

void* cuda_symbol(void* library, const char* name) {
  if (void* symbol = ::dlsym(library, name)) return symbol;
  throw std::runtime_error(std::string("the NVIDIA driver lacks ") + name +
                           ". torch_ipcrc needs driver 525 or later.");
}

const CudaApi* load_cuda_api() {
  void* library = ::dlopen("libcuda.so.1", RTLD_NOW);
  if (library == nullptr) return nullptr;
  static CudaApi api;
#define IPCRC_QUOTE(name) #name
#define IPCRC_LOAD(name) \
  api.name = reinterpret_cast<decltype(api.name)>(cuda_symbol(library, IPCRC_QUOTE(name)));
  IPCRC_CUDA_FUNCTIONS(IPCRC_LOAD)
  IPCRC_LOAD(cuStreamGetCaptureInfo_v2)
  IPCRC_LOAD(cuDeviceGetUuid_v2)
  const auto find = [&]<class Function>(Function& function, const char* name) {
    function = reinterpret_cast<Function>(::dlsym(library, name));
  };
  find(api.node_dependencies, "cuGraphNodeGetDependencies");
  find(api.node_dependencies_with_data, "cuGraphNodeGetDependencies_v2");
  find(api.cuCtxRecordEvent, "cuCtxRecordEvent");
#undef IPCRC_LOAD
#undef IPCRC_QUOTE
  const CUresult result = api.cuInit(0);
  if (result == CUDA_ERROR_NO_DEVICE || result == CUDA_ERROR_STUB_LIBRARY) return nullptr;
  api.check(result, "initialise CUDA (a forked child can't, if its parent has: use spawn)");
  return &api;
}

}  // namespace

void* loaded_cuda_symbol(const char* name) {
  void* library = ::dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  return library ? ::dlsym(library, name) : nullptr;
}

const CudaApi* CudaApi::get() {
  static const CudaApi* const api = load_cuda_api();
  return api;
}

void CudaApi::check(CUresult result, const char* action) const {
  if (result == CUDA_SUCCESS) return;
  const char* reason = nullptr;
  cuGetErrorString(result, &reason);
  throw std::runtime_error(std::string("torch_ipcrc could not ") + action + ": CUDA error " +
                           std::to_string(result) + ": " + (reason ? reason : "unknown"));
}

}  // namespace ipcrc
