#include "torch/python/bindings.h"

#include <torch/csrc/Exceptions.h>

#include "ipc/owner/owner.h"
#include "ipc/wire/envelope.h"
#include "os/context_lock.h"
#include "os/interrupt.h"
#include "runtime/out_of_memory.h"
#include "runtime/reclaim.h"
#include "sleep/chunks.h"
#include "torch/compat/python_objects.h"
#include "torch/current_region.h"
#include "torch/devices.h"
#include "torch/python/storages.h"

#ifdef IPCRC_WITH_CUDA
#include "torch/allocator/platform.h"
#endif

namespace ipcrc {
namespace {

void translate_error(std::exception_ptr thrown) {
  const auto raise = [](const char* module, const char* name, const std::exception& error) {
    py::set_error(py::module_::import(module).attr(name), error.what());
  };
  try {
    std::rethrow_exception(thrown);
  } catch (const ShareError& error) {
    // In the order of ShareError::Kind.
    static constexpr const char* kNames[] = {"IpcError",         "StaleMessageError",
                                             "PeerGoneError",    "BadMessageError",
                                             "PeerTimeoutError", "IncompleteUpdateError"};
    if (error.kind() == ShareError::Kind::kNameInUse)
      return raise("builtins", "FileExistsError", error);
    raise("torch_ipcrc._errors", kNames[static_cast<size_t>(error.kind())], error);
  } catch (python_error& error) {
    error.restore();
  } catch (const OutOfMemory& error) {
    raise("torch", "OutOfMemoryError", error);
  } catch (const NoRoom& error) {
    raise("torch", "OutOfMemoryError", error);
  }
}

void run_signal_handlers() {
  if (!Py_IsInitialized()) return;
  const py::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) throw py::error_already_set();
}

std::unique_ptr<Platform> make_platform() {
#ifdef IPCRC_WITH_CUDA
  return make_cuda_platform();
#else
  return std::make_unique<HostPlatform>();
#endif
}

void bind_messages(py::module_& module) {
  module.def("is_ours", [](const py::bytes& part) { return EnvelopeReader::recognizes(part); });

  module.def("open", [](const py::bytes& handle, const py::bytes& delivery, double timeout,
                        int device_index) {
    const Message message = Message::decode(handle, delivery);
    auto ref = std::move(open_messages({&message, 1}, timeout, device_index)[0]);
    ref->note_cached();
    return shared_storage_for(std::move(ref));
  });

  module.def(
      "open_again",
      [](const std::string& delivery, double timeout) {
        node().open_again(Delivery::decode(delivery), from_seconds(timeout),
                          {&CurrentRegion::without_saver()});
      },
      WithoutGil());

  module.def(
      "revoke",
      [](const std::string& delivery, double timeout) {
        node().revoke(Delivery::decode(delivery), from_seconds(timeout));
      },
      WithoutGil());

  module.def(
      "is_released",
      [](const std::string& delivery, bool strict, double timeout) {
        return node().is_released(Delivery::decode(delivery), strict, from_seconds(timeout));
      },
      WithoutGil());

  module.def(
      "revoke_older_than",
      [](double age) { return find_node() ? node().revoke_older_than(from_seconds(age)) : 0; },
      WithoutGil());
  module.def("unopened", [] { return find_node() ? node().unopened() : 0; }, WithoutGil());
  // Whether exiting now would leave no peer's stream waiting for one of ours.
  module.def(
      "fences_passed",
      [] {
        return !find_node() ||
               (node().fences().all_passed() && node().publications().fences_passed());
      },
      WithoutGil());
  module.def(
      "leave_folder",
      [] {
        if (Node* started = find_node()) started->prepare_to_exit();
      },
      WithoutGil());
}

void bind_memory(py::module_& module) {
  module.def("new_storage", &new_storage, WithoutGil());
  module.def("is_shareable", &is_shareable);
  module.def("is_recycled", [](const c10::Storage& storage) {
    return Heap::is_recycled(bytes_of(storage).start);
  });
  module.def("collect", [] {
    release_done_windows();
    const GilRelease release;
    collect(runtime());
  });
  module.def("empty_cache", [] {
    release_done_windows();
    const GilRelease release;
    if (Runtime* made = find_runtime()) empty_cache(*made);
  });
}

void bind_reports(py::module_& module) {
  module.def(
      "was_sent",
      [](Address address) {
        const std::optional<BlockView> block = Heap::view(address);
        return block && block->slot != kNoSlot;
      },
      WithoutGil());

  module.def(
      "ref_count",
      [](const c10::Storage& storage, double timeout) {
        return find_node() ? node().references(bytes_of(storage).start, from_seconds(timeout)) : 1;
      },
      WithoutGil());

  module.def(
      "shared_blocks",
      [] {
        std::vector<std::tuple<size_t, int, std::vector<int64_t>, uint64_t, bool, double>> rows;
        if (!find_node()) return rows;
        for (SharedBlock& block : node().owner().shared_blocks()) {
          rows.emplace_back(block.nbytes, block.driver->index(), std::move(block.pids),
                            block.unopened, block.in_limbo, to_seconds(block.age));
        }
        return rows;
      },
      WithoutGil());

  module.def(
      "stats",
      [](int device_index) {
        Driver& driver = driver_at(device_index);
        collect(runtime());
        Heap* heap = runtime().find_heap(device_index);
        const Readings readings = heap ? heap->statistics().read() : Readings();
        Node* sharing = find_node();
        const auto [sleeping_bytes, backup_bytes, copied_bytes] =
            heap ? runtime().sleep_totals(*heap) : Runtime::SleepTotals();
        return std::map<std::string, int64_t>{
            {"allocated_bytes", readings(Gauge::kAllocatedBytes).current},
            {"peak_allocated_bytes", readings(Gauge::kAllocatedBytes).peak},
            {"reserved_bytes", readings(Gauge::kReservedBytes).current},
            {"peak_reserved_bytes", readings(Gauge::kReservedBytes).peak},
            {"sleeping_bytes", sleeping_bytes},
            {"backup_bytes", backup_bytes},
            {"backup_copied_bytes", copied_bytes},
            {"limbo_bytes", sharing ? sharing->owner().limbo_bytes(driver) : 0},
            {"imported_bytes", sharing ? sharing->holder().imported_bytes(driver) : 0},
            {"waits_given_up", sharing ? sharing->holder().waits_given_up() : 0},
        };
      },
      WithoutGil());
}

}  // namespace

void start_cuda_for(std::span<const Message> messages) {
  const auto on_gpu = [](const Message& message) { return message.block.device != Uuid{}; };
  if (const auto first = std::ranges::find_if(messages, on_gpu); first != messages.end()) {
    // First, since PyTorch's error would not say which GPU is missing.
    home_of(runtime().platform(), first->block);
    start_cuda();
  }
}

std::vector<std::unique_ptr<HoldRef>> open_messages(std::span<const Message> messages,
                                                    double timeout,
                                                    std::optional<int> device_index) {
  start_cuda_for(messages);
  const GilRelease release;
  return node().open(messages, from_seconds(timeout), device_index,
                     {&CurrentRegion::without_saver()});
}

}  // namespace ipcrc

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
  using namespace ipcrc;
  py::register_local_exception_translator(&translate_error);
  set_interrupt_check(&run_signal_handlers);
  if (was_forked_after_cuda_started()) leave_contexts_after_fork();
  // Runs after all of Python's exit handlers, and before the CUDA driver's.
  Py_AtExit([] {
    if (Runtime* made = find_runtime()) made->stop_threads();
  });

  module.def("configure",
             [](std::vector<uid_t> allowed_uids, std::optional<double> message_ttl,
                std::optional<double> stream_timeout, bool fixed_segments, std::string folder) {
               configure_runtime({{std::move(allowed_uids), from_optional_seconds(message_ttl),
                                   from_optional_seconds(stream_timeout), std::move(folder)},
                                  {.fixed = fixed_segments}},
                                 &make_platform);
             });
  bind_checks(module);
  bind_messages(module);
  bind_reducers(module);
  bind_share(module);
  bind_receive(module);
  bind_publications(module);
  bind_sleep(module);
  bind_survey(module);
  bind_windows(module);
  bind_memory(module);
  bind_reports(module);
#ifdef IPCRC_WITH_CUDA
  bind_cuda(module);
#endif
}
