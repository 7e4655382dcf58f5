#include "torch/allocator/allocator.h"
#include "torch/allocator/pinned.h"
#include "torch/allocator/workspaces.h"
#include "torch/compat/cuda_blas_tables.h"
#include "torch/python/bindings.h"

namespace ipcrc {
namespace {

#if PY_VERSION_HEX < 0x030d0000
// It is the same function for every thread that `threading` starts. Relaxed: it orders nothing.
std::atomic<void (*)(void*)> wake_joiners = nullptr;

// Only a thread itself sets this field of its state, so it needs no GIL.
void end_workspaces_before_join() {
  constexpr auto on_delete = +[](void* data) {
    end_threads_workspaces();
    wake_joiners.load(std::memory_order_relaxed)(data);
  };
  PyThreadState* state = PyGILState_GetThisThreadState();
  if (state == nullptr || state->on_delete == nullptr) return;
  void (*known)(void*) = nullptr;
  wake_joiners.compare_exchange_strong(known, state->on_delete, std::memory_order_relaxed);
  if (state->on_delete == wake_joiners.load(std::memory_order_relaxed))
    state->on_delete = on_delete;
}
#endif

void bind_workspaces(py::module_& module) {
#if PY_VERSION_HEX < 0x030d0000
  set_thread_end_hook(&end_workspaces_before_join);
#endif
  module.def(
      "workspaces",
      [] {
        std::vector<std::tuple<int, Address, size_t, PoolId>> rows;
        if (Workspaces* all = workspaces_if_any()) {
          for (const Workspaces::View& one : all->list()) {
            rows.emplace_back(one.stream.driver->index(), address_of(one.stream.handle),
                              one.range.size, one.graph);
          }
        }
        return rows;
      },
      WithoutGil());

  module.def(
      "clear_workspaces",
      [] {
        clear_blas_tables();
        std::vector<std::tuple<Workspaces::Entry, Workspaces::Thread, int, bool>> rows;
        if (Workspaces* all = workspaces_if_any()) {
          all->clear(Workspaces::calling_thread());
          for (const Workspaces::View& one : all->awaiting_threads()) {
            rows.emplace_back(one.entry, one.thread, one.stream.driver->index(),
                              is_autograd_thread(one.thread));
          }
        }
        return rows;
      },
      WithoutGil());

  module.def(
      "confirm_workspace_unused",
      [](Workspaces::Entry entry) {
        if (Workspaces* all = workspaces_if_any()) all->confirm(entry);
      },
      WithoutGil());
}

void bind_pinned(py::module_& module) {
  module.def("is_pinned_installed", &is_pinned_installed);
  module.def("set_pinned_idle_limit", &set_pinned_idle_limit, WithoutGil());
  module.def("empty_pinned_cache", &empty_pinned_cache, WithoutGil());
  module.def(
      "pinned_stats",
      [] {
        const PinnedStats stats = pinned_stats();
        return std::map<std::string, int64_t>{
            {"allocated_bytes", stats.live_bytes.current},
            {"peak_allocated_bytes", stats.live_bytes.peak},
            {"pending_bytes", stats.active_bytes.current - stats.live_bytes.current},
            {"idle_bytes", stats.idle_bytes()},
            {"reserved_bytes", stats.reserved_bytes.current},
            {"peak_reserved_bytes", stats.reserved_bytes.peak},
        };
      },
      WithoutGil());
}

}  // namespace

void bind_cuda(py::module_& module) {
  module.def("configure_cuda", [](bool workspaces, bool pinned) {
    configure_cuda({.workspaces = workspaces, .pinned = pinned});
  });
  module.def("allocator", &cuda_allocator);
  module.def("is_installed", &is_installed);
  module.def("can_install", &can_install);
  module.def("install_companions", &install_companions);
  bind_workspaces(module);
  bind_pinned(module);
}

}  // namespace ipcrc
