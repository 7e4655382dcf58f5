#include "torch/allocator/workspaces.h"

#include <c10/cuda/CUDAStream.h>
#include <pthread.h>

#include <set>

#include "os/mutex.h"
#include "os/report.h"
#include "torch/allocator/blocks.h"
#include "torch/compat/cuda_blas_lookup.h"
#include "torch/compat/cuda_blas_tables.h"
#include "torch/devices.h"

namespace ipcrc {
namespace {

void erase_workspace_entry(void* context) noexcept {
  const std::unique_ptr<BlasEntry> entry(static_cast<BlasEntry*>(context));
  if (Workspaces* all = workspaces_if_any())
    all->erased(entry->number, Workspaces::calling_thread());
}

class TorchWorkspaces final : public Workspaces::Client {
 public:
  LeafMutex mutex;
  std::set<Workspaces::Thread> autograd_threads;

 private:
  Address allocate(Heap& heap, size_t bytes, StreamHandle stream, Placement placement,
                   const Region& region) override {
    return address_of(allocate_cuda(device_of(heap.driver()).index(), bytes,
                                    static_cast<cudaStream_t>(stream), placement, region));
  }
  void free(Address address) noexcept override { free_cuda(pointer_at(address)); }
  void filter_entries(const std::function<bool(Workspaces::Entry)>& stays) override {
    filter_blas_entries(&erase_workspace_entry, Workspaces::calling_thread(), stays);
  }
};

// Set at import.
void (*arrange_thread_end)() = nullptr;

TorchWorkspaces& torch_workspaces() {
  static TorchWorkspaces* const made = new TorchWorkspaces;
  return *made;
}

// One is made inside the look-up, which has made the thread's handle by then. So it is destroyed
// before that handle goes back to PyTorch's pool, for another thread to find our entries under.
struct WorkspaceThread {
  WorkspaceThread() {
    if (has_autograd_thread_name()) {
      std::lock_guard lock(torch_workspaces().mutex);
      torch_workspaces().autograd_threads.insert(Workspaces::calling_thread());
    }
    if (arrange_thread_end != nullptr) arrange_thread_end();
  }
  ~WorkspaceThread() { end_threads_workspaces(); }
};

// What the calling thread may have in PyTorch's tables.
thread_local struct {
  bool any = false;
  bool of_a_graph = false;
} own_entries;

void before_look_up() noexcept try {
  Workspaces* all = workspaces_if_any();
  if (all == nullptr || !own_entries.any) return;
  const c10::DeviceIndex device = allocating_device();
  const StreamHandle stream = c10::cuda::getCurrentCUDAStream(device).stream();
  Heap* heap = runtime().find_heap(device);
  if (heap == nullptr) return;
  const PoolId graph = heap->private_pools().graph_of(stream);
  if (graph == kDefaultPool && !own_entries.of_a_graph) return;
  own_entries.of_a_graph = all->before_look_up(*heap, Workspaces::calling_thread(), stream, graph);
} catch (...) {
  // The device is broken or going away, and the caller may be a graph's destructor.
}

}  // namespace

bool watch_workspace_lookups() {
  return BlasLookup::watch(&before_look_up);
}

Workspaces* workspaces_if_any() {
  Runtime* made = find_runtime();
  return made ? made->find_workspaces() : nullptr;
}

bool is_autograd_thread(Workspaces::Thread thread) {
  std::lock_guard lock(torch_workspaces().mutex);
  return torch_workspaces().autograd_threads.contains(thread);
}

c10::DataPtr take_workspace(c10::DeviceIndex device, size_t size) {
  thread_local const WorkspaceThread thread;
  const c10::cuda::CUDAStream stream = c10::cuda::getCurrentCUDAStream(device);
  auto entry = std::make_unique<BlasEntry>(
      BlasEntry{0, Workspaces::calling_thread(), is_pytorchs_own(stream)});
  const Workspaces::View taken = runtime()
                                     .workspaces(torch_workspaces())
                                     .take({cuda_heap(device), entry->thread, stream.stream(), size,
                                            entry->stream_lasts, &CurrentRegion::get()});
  entry->number = taken.entry;
  own_entries.any = true;
  own_entries.of_a_graph |= taken.graph != kDefaultPool;
  return {
      pointer_at(taken.range.start), entry.release(), &erase_workspace_entry, {c10::kCUDA, device}};
}

void set_thread_end_hook(void (*arrange)()) {
  arrange_thread_end = arrange;
}

void end_threads_workspaces() noexcept {
  try {
    if (Workspaces* all = workspaces_if_any()) all->thread_ended(Workspaces::calling_thread());
  } catch (const std::exception& error) {
    report(std::string("a thread could not give up its cuBLAS workspaces: ") + error.what());
  }
}

}  // namespace ipcrc
