#include "torch/allocator/malloc_hook.h"

#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <link.h>

#include <atomic>

namespace ipcrc {
namespace {

struct Hooks {
  std::optional<std::string> first, first_but_the_saver;
};

// Relaxed: it is set before CUDA starts, and publishes nothing.
std::atomic<bool> saver_is_accepted = false;

const link_map* library_of(void* symbol) {
  Dl_info info;
  void* library = nullptr;
  ::dladdr1(symbol, &info, &library, RTLD_DL_LINKMAP);
  return static_cast<const link_map*>(library);
}

// Itself, and not through a library that it needs.
bool defines(const link_map* library, const char* name) {
  void* handle = ::dlopen(library->l_name, RTLD_LAZY | RTLD_NOLOAD);
  if (handle == nullptr) return false;
  const bool found = library_of(::dlsym(handle, name)) == library;
  ::dlclose(handle);
  return found;
}

// A library that also counts the devices is a whole CUDA runtime, under whatever name.
Hooks find_hooks() {
  cudaError_t (*const allocate)(void**, size_t) = &cudaMalloc;
  const link_map* first = library_of(reinterpret_cast<void*>(allocate));
  const link_map* runtime = library_of(reinterpret_cast<void*>(&cudaGetDeviceCount));
  if (first == nullptr || runtime == nullptr || first == runtime) return {};
  // Each hook passes its calls on to the next.
  for (const link_map* next = first; next != nullptr && next != runtime; next = next->l_next) {
    if ((next == first || defines(next, "cudaMalloc")) && !defines(next, "tms_pause")) {
      if (next != first && defines(next, "cudaGetDeviceCount")) break;
      return {first->l_name, next->l_name};
    }
  }
  return {first->l_name, std::nullopt};
}

}  // namespace

const std::optional<std::string>& cuda_malloc_hook() {
  static const auto& hooks = *new Hooks(find_hooks());
  return saver_is_accepted.load(std::memory_order_relaxed) ? hooks.first_but_the_saver
                                                           : hooks.first;
}

void accept_memory_saver_hook() {
  saver_is_accepted.store(true, std::memory_order_relaxed);
}

}  // namespace ipcrc
