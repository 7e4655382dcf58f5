#include "torch/allocator/allocator.h"
#include "torch/allocator/pinned.h"
#include "torch/allocator/workspaces.h"
#include "torch/compat/cuda_blas_tables.h"
#include "torch/compat/python_threads.h"
#include "torch/python/bindings.h"

namespace ipcrc {
namespace {

void bind_workspaces(py::module_& module) {
  set_thread_end_hook(&run_before_join<&end_threads_workspaces>);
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
  module.def("configure_cuda", [](bool workspaces, bool pinned, bool polls_streams) {
    configure_cuda({.workspaces = workspaces, .pinned = pinned, .polls_streams = polls_streams});
  });
  module.def("allocator", [] {
    const std::optional<std::string> obstacle = install_obstacle();
    TORCH_CHECK(!obstacle, "torch_ipcrc's allocator can't be installed: ", *obstacle);
    return cuda_allocator();
  });
  module.def("is_installed", &is_installed);
  module.def("can_install", &can_install);
  module.def("install_companions", &install_companions);
  bind_workspaces(module);
  bind_pinned(module);
  bind_memory_saver(module);
}

}  // namespace ipcrc
