#include "torch/compat/cuda_blas_lookup.h"

#include <dlfcn.h>
#include <unwind.h>

#include "torch/compat/cuda_blas_tables.h"
#include "torch/compat/cuda_call_slots.h"

namespace at::cuda {

// From 2.15 on it allocates both the workspaces of the tables and those of single operations.
[[gnu::weak]] C10_IMPORT c10::DataPtr allocateCUDABlasWorkspace(size_t size);

}  // namespace at::cuda

namespace ipcrc {
namespace {

// Set before the slots that lead to it.
void (*before_lookup)() noexcept = nullptr;
// Where this thread last asked for a table.
thread_local const void* last_table_request = nullptr;

// Every look-up begins by asking for its table.
template <size_t table>
void* watched_getter() {
  before_lookup();
  last_table_request = __builtin_return_address(0);
  return blas_table_getters()[table]();
}

// Null if the code has no unwind tables.
void* function_around(const void* return_address) {
  return _Unwind_FindEnclosingFunction(const_cast<void*>(return_address));
}

// Whether `function` has made the call that returns to `caller`, itself or through two helpers.
bool is_called_from(const void* caller, const void* function) {
  struct Walk {
    const Address caller, function;
    int frames_left = 3;
    bool reached_caller = false;
    bool found = false;
  } walk{address_of(caller), address_of(function)};
  const auto visit = [](_Unwind_Context* frame, void* state) {
    Walk& walk = *static_cast<Walk*>(state);
    walk.reached_caller |= _Unwind_GetIP(frame) == walk.caller;
    if (!walk.reached_caller) return _URC_NO_REASON;
    walk.found = _Unwind_GetRegionStart(frame) == walk.function;
    return walk.found || --walk.frames_left == 0 ? _URC_END_OF_STACK : _URC_NO_REASON;
  };
  _Unwind_Backtrace(visit, &walk);
  return walk.found;
}

bool is_in_lookup(const void* caller) {
  return last_table_request && is_called_from(caller, function_around(last_table_request));
}

void* getter_address(size_t table) {
  return reinterpret_cast<void*>(blas_table_getters()[table]);
}

// An allocator that wraps ours calls it from one place, for workspaces and tensors alike.
bool is_in_torch_cuda(const void* code) {
  Dl_info here, there;
  return ::dladdr(code, &here) != 0 && ::dladdr(getter_address(0), &there) != 0 &&
         here.dli_fbase == there.dli_fbase;
}

Check::Failure probe_blas_lookup() {
  for (void* getter : {getter_address(0), getter_address(1)}) {
    if (getter == nullptr) return "PyTorch doesn't export its tables of workspaces";
    if (call_slot_of(getter) == nullptr) return "PyTorch was linked to reach its tables directly";
    if (function_around(static_cast<char*>(getter) + 1) != getter) {
      return "PyTorch was compiled without unwind tables";
    }
  }
  return std::nullopt;
}

}  // namespace

constinit Check blas_lookup_check{"the look-up of cuBLAS workspaces",
                                  "cuBLAS workspaces are left to PyTorch", &probe_blas_lookup};

bool BlasLookup::watch(void (*before)() noexcept) {
  if (!blas_tables_check.passes() || !blas_lookup_check.passes()) return false;
  void** const blas = call_slot_of(getter_address(0));
  void** const blas_lt = call_slot_of(getter_address(1));
  if (!make_writable(blas) || !make_writable(blas_lt)) {
    blas_lookup_check.fail("the system refuses to let the dynamic linker's slots be written");
    return false;
  }
  before_lookup = before;
  *blas = reinterpret_cast<void*>(&watched_getter<0>);
  *blas_lt = reinterpret_cast<void*>(&watched_getter<1>);
  return true;
}

bool BlasLookup::inspect(const void* caller) {
  static std::atomic<const void*> lookups[1 << kSlotBits];
  // Two busy places with one slot would otherwise push each other out for ever.
  size_t slot = slot_of(caller);
  for (size_t tries = 0; tries < 4; ++tries, slot = (slot + 1) % std::size(others_)) {
    const void* other = others_[slot].load(std::memory_order_relaxed);
    const void* lookup = lookups[slot].load(std::memory_order_relaxed);
    if (other == caller || lookup == caller) return lookup == caller;
    if (other == nullptr && lookup == nullptr) break;
  }
  // The answer for a helper with both kinds of caller can't be remembered.
  void* const shared_helper = reinterpret_cast<void*>(&at::cuda::allocateCUDABlasWorkspace);
  if (shared_helper && function_around(caller) == shared_helper) return is_in_lookup(caller);
  const bool found = is_in_lookup(caller) && is_in_torch_cuda(caller);
  (found ? lookups : others_)[slot].store(caller, std::memory_order_relaxed);
  return found;
}

}  // namespace ipcrc
