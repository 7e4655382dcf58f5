#include "torch/cuda_workspaces.h"

#include <c10/cuda/CUDAStream.h>
#include <pthread.h>

#include <set>

#include "driver/report.h"
#include "torch/cuda_blas_tables.h"
#include "torch/cuda_blocks.h"
#include "torch/runtime.h"

namespace ipcrc {
namespace {

void erase_workspace_entry(void* entry) noexcept {
  if (Workspaces* all = workspaces_if_any()) all->erased(address_of(entry), calling_thread());
}

class TorchWorkspaces final : private Workspaces::Client {
 public:
  Workspaces all{*this};

  std::mutex mutex;
  std::set<Workspaces::Thread> autograd_threads;

 private:
  Address allocate(Heap& heap, size_t bytes, StreamHandle stream) override {
    return address_of(
        allocate_cuda(device_of(heap.driver()).index(), bytes, static_cast<cudaStream_t>(stream)));
  }
  void free(Address address) noexcept override { free_cuda(pointer_at(address)); }
  void move_entries(const std::function<Workspaces::Place(Workspaces::Entry)>& place) override {
    move_blas_entries(&erase_workspace_entry, place);
  }
};

// Never destroyed. Release in torch_workspaces(), and acquire everywhere else.
std::atomic<TorchWorkspaces*> current_workspaces = nullptr;
// Set at import.
void (*arrange_thread_end)() = nullptr;

TorchWorkspaces& torch_workspaces() {
  static TorchWorkspaces* const made = [] {
    ::pthread_atfork(nullptr, nullptr, [] { current_workspaces = nullptr; });
    current_workspaces.store(new TorchWorkspaces, std::memory_order_release);
    return current_workspaces.load(std::memory_order_relaxed);
  }();
  return *made;
}

// One is made inside the look-up, which has made the thread's handle by then. So it is destroyed
// before that handle goes back to PyTorch's pool, for another thread to find our entries under.
struct WorkspaceThread {
  WorkspaceThread() {
    char name[16] = "";
    ::pthread_getname_np(::pthread_self(), name, sizeof(name));
    if (std::string_view(name).starts_with("pt_autograd")) {
      std::lock_guard lock(torch_workspaces().mutex);
      torch_workspaces().autograd_threads.insert(calling_thread());
    }
    if (arrange_thread_end != nullptr) arrange_thread_end();
  }
  ~WorkspaceThread() { end_threads_workspaces(); }
};

// PyTorch never destroys the default stream or those of its pool. Any other's id is its address.
bool is_pytorchs_own(c10::cuda::CUDAStream stream) {
  return stream.id() == 0 || stream.id() % 2 != 0;
}

}  // namespace

Workspaces* workspaces_if_any() {
  TorchWorkspaces* existing = current_workspaces.load(std::memory_order_acquire);
  return existing ? &existing->all : nullptr;
}

Workspaces::Thread calling_thread() {
  return ::pthread_self();
}

bool is_autograd_thread(Workspaces::Thread thread) {
  std::lock_guard lock(torch_workspaces().mutex);
  return torch_workspaces().autograd_threads.contains(thread);
}

c10::DataPtr take_workspace(c10::DeviceIndex device, size_t size) {
  thread_local const WorkspaceThread thread;
  const c10::cuda::CUDAStream stream = c10::cuda::getCurrentCUDAStream(device);
  const Workspaces::View taken = torch_workspaces().all.take(
      {cuda_heap(device), calling_thread(), stream.stream(), size, is_pytorchs_own(stream)});
  return {pointer_at(taken.range.start),
          pointer_at(taken.entry),
          &erase_workspace_entry,
          {c10::kCUDA, device}};
}

void give_up_idle_workspaces(Heap& heap, bool urgent) {
  Workspaces* all = workspaces_if_any();
  if (all == nullptr) return;
  const auto current = c10::cuda::getCurrentCUDAStream(device_of(heap.driver()).index());
  all->make_room(heap, calling_thread(), current.stream(), urgent);
}

void set_workspaces_aside(Heap& heap, StreamHandle stream) {
  Workspaces* all = workspaces_if_any();
  if (all == nullptr) return;
  const bool fragile = BlasLookup::needs_entry_to_stay();
  all->begin_capture(heap, stream, [&](Workspaces::Thread thread) {
    return fragile && thread != calling_thread() && !is_autograd_thread(thread);
  });
}

void set_thread_end_hook(void (*arrange)()) {
  arrange_thread_end = arrange;
}

void end_threads_workspaces() noexcept {
  try {
    if (Workspaces* all = workspaces_if_any()) all->thread_ended(calling_thread());
  } catch (const std::exception& error) {
    report(std::string("a thread could not give up its cuBLAS workspaces: ") + error.what());
  }
}

}  // namespace ipcrc
