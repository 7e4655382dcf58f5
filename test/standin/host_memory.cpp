// Pinned host memory. Every device reaches it, at the address that it has on the host.
#include <sys/mman.h>

#include "captures.h"
#include "memory.h"

namespace standin {
namespace {

size_t unregister(void* memory) {
  current_device();
  forbid_during_capture();
  require(space().registered.contains(address_of(memory)), CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED);
  const size_t size = space().registered[address_of(memory)].size;
  stop_launches_until_idle();
  space().registered.erase(address_of(memory));
  return size;
}

}  // namespace

extern "C" {

CUresult cuMemHostRegister(void* memory, size_t size, unsigned) {
  return context_call([&] {
    current_device();
    forbid_during_capture();
    require(size > 0 && !is_device_address(address_of(memory)));
    require(!overlaps(space().registered, address_of(memory), size),
            CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED);
    space().registered[address_of(memory)] = {size};
  });
}

CUresult cuMemHostUnregister(void* memory) {
  return context_call([&] { unregister(memory); });
}

CUresult cuMemHostGetDevicePointer(CUdeviceptr* address, void* memory, unsigned) {
  return context_call([&] {
    current_device();
    require(find_range(space().registered, address_of(memory)));
    *address = address_of(memory);
  });
}

CUresult cuMemHostAlloc(void** memory, size_t size, unsigned) {
  return context_call([&] {
    current_device();
    forbid_during_capture();
    *memory = nullptr;
    if (size == 0) return;
    void* pages = ::mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    require(pages != MAP_FAILED, CUDA_ERROR_OUT_OF_MEMORY);
    space().registered[address_of(*memory = pages)] = {size};
  });
}

CUresult cuMemFreeHost(void* memory) {
  return context_call([&] {
    if (memory != nullptr) ::munmap(memory, unregister(memory));
  });
}

}  // extern "C"
}  // namespace standin
