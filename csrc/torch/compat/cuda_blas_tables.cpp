#include "torch/compat/cuda_blas_tables.h"

#include <dlfcn.h>
#include <unwind.h>

#include <map>
#include <shared_mutex>

#include "torch/compat/cuda_call_slots.h"
#include "torch/compat/versions.h"

// What ATen/cuda/CUDAContextLight.h declares. That needs the headers of cuBLAS, cuSPARSE and
// cuSOLVER, which many machines lack.
struct cublasContext;

// Weak, since a build of PyTorch may have cuBLAS inside it. The results are cublasStatus_t.
extern "C" {
[[gnu::weak]] C10_IMPORT int cublasGetStream_v2(void* handle, void** stream);
[[gnu::weak]] C10_IMPORT int cublasSetStream_v2(void* handle, void* stream);
[[gnu::weak]] C10_IMPORT int cublasSetWorkspace_v2(void* handle, void* workspace, size_t size);
}

namespace at::cuda {

struct WorkspaceMapWithMutex {
#if IPCRC_HAS_WORKSPACE_SIZES
  std::map<std::tuple<void*, void*>, std::pair<DataPtr, size_t>> map;
#else
  std::map<std::tuple<void*, void*>, DataPtr> map;
#endif
  std::shared_mutex mutex;
};

C10_IMPORT WorkspaceMapWithMutex& cublas_handle_stream_to_workspace();
C10_IMPORT WorkspaceMapWithMutex& cublaslt_handle_stream_to_workspace();
C10_IMPORT void clearCublasWorkspaces();
C10_IMPORT void* getCUDABlasLtWorkspace();
#if IPCRC_HAS_BARE_BLAS_HANDLE
C10_IMPORT cublasContext* getCurrentCUDABlasHandle(bool setup);
#else
C10_IMPORT cublasContext* getCurrentCUDABlasHandle();
#endif

}  // namespace at::cuda

namespace ipcrc {
namespace {

using BlasTable = at::cuda::WorkspaceMapWithMutex;
using BlasEntries = decltype(BlasTable::map);

const c10::DataPtr& data_of(const BlasEntries::value_type& entry) {
#if IPCRC_HAS_WORKSPACE_SIZES
  return entry.second.first;
#else
  return entry.second;
#endif
}

struct StackWalk {
  const Address caller;
  // The look-up allocates through at most two helpers.
  int frames_left = 3;
  bool reached_caller = false;
  bool found = false;
};

_Unwind_Reason_Code visit_frame(_Unwind_Context* frame, void* state) {
  StackWalk& walk = *static_cast<StackWalk*>(state);
  walk.reached_caller |= _Unwind_GetIP(frame) == walk.caller;
  if (!walk.reached_caller) return _URC_NO_REASON;
  const Address function = _Unwind_GetRegionStart(frame);
  walk.found = function == reinterpret_cast<Address>(&at::cuda::getCurrentCUDABlasHandle) ||
               function == reinterpret_cast<Address>(&at::cuda::getCUDABlasLtWorkspace);
  return walk.found || --walk.frames_left == 0 ? _URC_END_OF_STACK : _URC_NO_REASON;
}

// An allocator that wraps ours calls it from one place, for workspaces and tensors alike.
bool is_in_torch_cuda(const void* code) {
  Dl_info here, there;
  return ::dladdr(code, &here) != 0 &&
         ::dladdr(reinterpret_cast<void*>(&at::cuda::clearCublasWorkspaces), &there) != 0 &&
         here.dli_fbase == there.dli_fbase;
}

const BlasEntry& our_entry(const BlasEntries::value_type& entry) {
  return *static_cast<const BlasEntry*>(data_of(entry).get_context());
}

// The result's deleters must run without the table's lock.
BlasEntries extract_entries(BlasTable& table, c10::DeleterFnPtr deleter,
                            const std::function<bool(Workspaces::Entry)>& stays) {
  BlasEntries removed;
  std::lock_guard lock(table.mutex);
  for (auto next = table.map.begin(); next != table.map.end();) {
    const auto entry = next++;
    if (data_of(*entry).get_deleter() == deleter && !stays(our_entry(*entry).number)) {
      removed.insert(table.map.extract(entry));
    }
  }
  return removed;
}

// A handle has the workspace of the stream that it was last set to.
void detach_handle(void* handle, void* stream, bool stream_lasts) {
  void* current = nullptr;
  if (cublasGetStream_v2 == nullptr || cublasGetStream_v2(handle, &current) != 0) return;
  if (current != stream) return;
  // Setting a stream restores cuBLAS's own workspace, but may touch the stream.
  stream_lasts ? cublasSetStream_v2(handle, stream) : cublasSetWorkspace_v2(handle, nullptr, 0);
}

// Set before the slots that lead to it.
void (*before_lookup)() noexcept = nullptr;

// Every look-up begins by asking for its table.
template <BlasTable& (*table)()>
BlasTable& watched() {
  before_lookup();
  return table();
}

}  // namespace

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
  StackWalk walk{address_of(caller)};
  _Unwind_Backtrace(&visit_frame, &walk);
  const bool found = walk.found && is_in_torch_cuda(caller);
  (found ? lookups : others_)[slot].store(caller, std::memory_order_relaxed);
  return found;
}

bool BlasLookup::watch(void (*before)() noexcept) {
  constexpr auto blas = &at::cuda::cublas_handle_stream_to_workspace;
  constexpr auto blas_lt = &at::cuda::cublaslt_handle_stream_to_workspace;
  void** const blas_slot = call_slot_of(reinterpret_cast<void*>(blas));
  void** const blas_lt_slot = call_slot_of(reinterpret_cast<void*>(blas_lt));
  if (blas_slot == nullptr || blas_lt_slot == nullptr) return false;
  before_lookup = before;
  *blas_slot = reinterpret_cast<void*>(&watched<blas>);
  *blas_lt_slot = reinterpret_cast<void*>(&watched<blas_lt>);
  return true;
}

void filter_blas_entries(c10::DeleterFnPtr deleter, Workspaces::Thread caller,
                         const std::function<bool(Workspaces::Entry)>& stays) {
  for (const auto& entry :
       extract_entries(at::cuda::cublas_handle_stream_to_workspace(), deleter, stays)) {
    const auto [handle, stream] = entry.first;
    const BlasEntry& ours = our_entry(entry);
    if (ours.thread == caller) detach_handle(handle, stream, ours.stream_lasts);
  }
  extract_entries(at::cuda::cublaslt_handle_stream_to_workspace(), deleter, stays);
}

void clear_blas_tables() {
  at::cuda::clearCublasWorkspaces();
}

}  // namespace ipcrc
