#include "torch/cuda_blas_tables.h"

#include <c10/util/env.h>
#include <dlfcn.h>
#include <unwind.h>

#include <map>
#include <shared_mutex>

#include "torch/versions.h"

// What ATen/cuda/CUDAContextLight.h declares. That needs the headers of cuBLAS, cuSPARSE and
// cuSOLVER, which many machines lack.
struct cublasContext;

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

// `aside` is guarded by the table's lock.
void move_entries_of(BlasTable& table, BlasEntries& aside, c10::DeleterFnPtr deleter,
                     const std::function<Workspaces::Place(Workspaces::Entry)>& place) {
  using Place = Workspaces::Place;
  // Declared first, so that the deleters run without the lock.
  std::vector<BlasEntries::node_type> removed;
  std::lock_guard lock(table.mutex);
  std::vector<std::pair<BlasEntries::node_type, Place>> moving;
  for (BlasEntries* entries : {&table.map, &aside}) {
    for (auto next = entries->begin(); next != entries->end();) {
      const auto entry = next++;
      if (data_of(*entry).get_deleter() != deleter) continue;
      const Place to = place(address_of(data_of(*entry).get_context()));
      const Place from = entries == &aside ? Place::kAside : Place::kTable;
      if (to != from) moving.emplace_back(entries->extract(entry), to);
    }
  }
  for (auto& [node, to] : moving) {
    // If the key has a later entry by now, the node comes back.
    if (to != Place::kNowhere)
      node = (to == Place::kTable ? table.map : aside).insert(std::move(node)).node;
    removed.push_back(std::move(node));
  }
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

bool BlasLookup::needs_entry_to_stay() {
  return !IPCRC_HAS_BARE_BLAS_HANDLE &&
         c10::utils::check_env("TORCH_CUBLASLT_UNIFIED_WORKSPACE") == true;
}

void move_blas_entries(c10::DeleterFnPtr deleter,
                       const std::function<Workspaces::Place(Workspaces::Entry)>& place) {
  static auto& aside = *new std::array<BlasEntries, 2>;
  move_entries_of(at::cuda::cublas_handle_stream_to_workspace(), aside[0], deleter, place);
  move_entries_of(at::cuda::cublaslt_handle_stream_to_workspace(), aside[1], deleter, place);
}

void clear_blas_tables() {
  at::cuda::clearCublasWorkspaces();
}

}  // namespace ipcrc
