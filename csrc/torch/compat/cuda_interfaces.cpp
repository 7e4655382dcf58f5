#include "torch/compat/cuda_interfaces.h"

#include <ATen/core/CachingHostAllocator.h>
#include <dlfcn.h>
#include <link.h>
#include <torch/csrc/cuda/CUDAPluggableAllocator.h>

#include <array>
#include <bit>

#include "torch/compat/cuda_stock.h"
#include "torch/compat/versions.h"

namespace ipcrc {
namespace {

// The slots that we know of in each table of virtual functions: those of 2.11, and the later ones.
constexpr size_t kKnownAllocatorSlots =
    50 + IPCRC_HAS_OOM_REJECTION + IPCRC_HAS_CONTEXT_FOR_POINTER + 2 * IPCRC_HAS_CAPTURE_NOTICES +
    IPCRC_HAS_ALLOCATE_WITH_ADDRESS + 2 * IPCRC_HAS_MEMORY_ANNOTATIONS + IPCRC_HAS_CAPTURE_QUERY +
    IPCRC_HAS_SEGMENT_RESTORE + IPCRC_HAS_ALLOCATION_STREAM;
constexpr size_t kKnownPinnedSlots =
    14 + 6 * IPCRC_HAS_PINNED_HISTORY + 6 * IPCRC_HAS_HOST_POOLS + IPCRC_HAS_ALLOCATION_STREAM;

// A subclass's first new virtual function comes after all of its base's, and in the Itanium ABI a
// pointer to it begins with its offset in the table (plus one, except on ARM).
template <class Interface>
size_t slots_of() {
  struct Extended : Interface {
    virtual void first_new() = 0;
  };
  return std::bit_cast<std::array<size_t, 2>>(&Extended::first_new)[0] / sizeof(void*);
}

template <class Interface, size_t known>
Check::Failure probe_virtuals() {
  const size_t slots = slots_of<Interface>();
  if (slots == known) return std::nullopt;
  return c10::str("it has ", slots, " virtual functions, and torch_ipcrc knows of ", known);
}

// Nothing if no library exports it.
std::optional<size_t> size_of_symbol(const char* name) {
  Dl_info info;
  Elf64_Sym* entry = nullptr;
  void* symbol = ::dlsym(RTLD_DEFAULT, name);
  if (symbol) ::dladdr1(symbol, &info, reinterpret_cast<void**>(&entry), RTLD_DL_SYMENT);
  return entry ? std::optional<size_t>(entry->st_size) : std::nullopt;
}

Check::Failure probe_allocator_interface() {
  using torch::cuda::CUDAPluggableAllocator::CUDAPluggableAllocator;
  // A table begins with two words that are not functions.
  const size_t declared = (2 + slots_of<CUDAPluggableAllocator>()) * sizeof(void*);
  const std::optional<size_t> compiled =
      size_of_symbol("_ZTVN5torch4cuda22CUDAPluggableAllocator22CUDAPluggableAllocatorE");
  if (compiled && compiled != declared) {
    return "PyTorch's headers and its library disagree on CUDAPluggableAllocator. Reinstall torch";
  }
  // at::cuda::getCUDADeviceAllocator()
  const auto in_charge = reinterpret_cast<c10::Allocator* (*)()>(
      ::dlsym(RTLD_DEFAULT, "_ZN2at4cuda22getCUDADeviceAllocatorEv"));
  if (in_charge && in_charge() != cca::allocator.load()) {
    return "PyTorch does not take its allocator from CUDACachingAllocator::allocator";
  }
  return std::nullopt;
}

}  // namespace

constinit Check allocator_interface_check{"how a CUDA allocator is put in charge",
                                          "the allocator is not installed",
                                          &probe_allocator_interface};

constinit Check allocator_virtuals_check{
    "the virtual functions of CUDAAllocator",
    "the new ones act as they do for any pluggable allocator: they raise, or do nothing",
    &probe_virtuals<cca::CUDAAllocator, kKnownAllocatorSlots>};

constinit Check pinned_virtuals_check{"the virtual functions of HostAllocator",
                                      "pinned memory is left to PyTorch",
                                      &probe_virtuals<at::HostAllocator, kKnownPinnedSlots>};

}  // namespace ipcrc
