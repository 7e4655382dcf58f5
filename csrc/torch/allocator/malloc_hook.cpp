#include "torch/allocator/malloc_hook.h"

#include <cuda_runtime_api.h>
#include <dlfcn.h>

namespace ipcrc {
namespace {

std::optional<std::string> find_cuda_malloc_hook() {
  // A library that also counts the devices is a whole CUDA runtime, under whatever name.
  cudaError_t (*const allocate)(void**, size_t) = &cudaMalloc;
  Dl_info allocates, counts;
  const bool found = ::dladdr(reinterpret_cast<void*>(allocate), &allocates) != 0 &&
                     ::dladdr(reinterpret_cast<void*>(&cudaGetDeviceCount), &counts) != 0;
  if (!found || allocates.dli_fbase == counts.dli_fbase) return std::nullopt;
  return allocates.dli_fname;
}

}  // namespace

const std::optional<std::string>& cuda_malloc_hook() {
  static const auto& hook = *new std::optional(find_cuda_malloc_hook());
  return hook;
}

}  // namespace ipcrc
