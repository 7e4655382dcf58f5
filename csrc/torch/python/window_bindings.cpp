// What torch_ipcrc/_window/ needs. A window is named by its number, which a compiled graph can
// hold.
#include <c10/core/DeviceGuard.h>

#include "torch/devices.h"
#include "torch/python/bindings.h"
#include "torch/python/storages.h"
#include "window/windows.h"

#ifdef IPCRC_WITH_CUDA
#include "torch/allocator/blocks.h"
#include "window/cuda_kernels.h"
#endif

namespace ipcrc {
namespace {

// Between two looks at Ctrl-C, and at whether the rank is gone.
constexpr Duration kWaitSlice = std::chrono::milliseconds(20);

Windows& windows() {
  return runtime().windows();
}

// Makes the device current, with its context.
struct OnDevice {
  explicit OnDevice(const Driver& driver) : guard(device_of(driver)) {
#ifdef IPCRC_WITH_CUDA
    if (device_of(driver).is_cuda()) allocating_device();
#endif
  }

  const c10::DeviceGuard guard;
};

// Calls action(window) without the GIL.
template <class Action>
auto with_window(int64_t number, Action action) {
  const std::shared_ptr<Window> window = windows().find(number);
  const GilRelease release;
  const OnDevice on_device(window->driver());
  return action(*window);
}

Range bytes_of_contiguous(const at::Tensor& tensor) {
  return {address_of(tensor.const_data_ptr()), tensor.nbytes()};
}

int64_t add_window(const at::Tensor& tensor, bool owning, uint32_t rank, uint32_t size) {
  const c10::Storage& storage = tensor.storage();
  if (tensor.is_cpu() && tensor.numel() > 0 && !is_shareable(storage)) make_shareable(storage);
  // A peer will write, so a copy-on-write storage must get its own copy now.
  storage.mutable_data();
  Driver& driver = driver_at(index_of(tensor.device()));
  Windows& all = windows();
  const GilRelease release;
  const OnDevice on_device(driver);
  Kernels* kernels = nullptr;
#ifdef IPCRC_WITH_CUDA
  if (tensor.is_cuda()) kernels = &cuda_kernels(driver.index());
#endif
  return all.add({driver, kernels, bytes_of_contiguous(tensor), owning, rank, size});
}

void wait_signal(int64_t number, int64_t rank) {
  const Time deadline = Clock::now() + node().settings().effective_stream_timeout();
  while (!with_window(number,
                      [rank](Window& window) { return window.wait_signal(rank, kWaitSlice); })) {
    if (PyErr_CheckSignals() != 0) throw py::error_already_set();
    if (Clock::now() < deadline) continue;
    throw ShareError(ShareError::Kind::kTimeout,
                     "rank " + std::to_string(rank) +
                         " sent no signal within TORCH_IPCRC_STREAM_TIMEOUT. If it is stopped or "
                         "slow, wait again; nothing was lost.");
  }
}

struct PinnedWindow {
  const Node* node;
  std::shared_ptr<Window> window;

  static void end(void* context) noexcept try {
    auto* pinned = static_cast<PinnedWindow*>(context);
    // One that was inherited through a fork is the parent's to end.
    if (pinned->node == find_node()) std::unique_ptr<PinnedWindow>(pinned)->window->unpin();
  } catch (...) {
    // The window stays until the process ends, which is safe.
  }
};

c10::Storage remote_storage(int64_t number, int64_t rank) {
  const std::shared_ptr<Window> kept = windows().find(number);
  return with_window(number, [&](Window& window) {
    const Range bytes = window.buffer_of(rank);
    if (std::unique_ptr<HoldRef> ref = window.hold_ref_of(rank)) return storage_for(std::move(ref));
    window.pin();
    c10::DataPtr data(pointer_at(bytes.start), new PinnedWindow{&node(), kept}, &PinnedWindow::end,
                      device_of(window.driver()));
    return c10::Storage(c10::Storage::use_byte_size_t(), bytes.size, std::move(data));
  });
}

// The extents under a tensor of this process's, each as its address and size.
std::vector<std::pair<Address, size_t>> extents_under(const at::Tensor& tensor) {
  const Range bytes = bytes_of_contiguous(tensor);
  std::vector<std::pair<Address, size_t>> ranges;
  if (bytes.size == 0 || !Heap::has_block(bytes)) return ranges;
  for (const auto& extent : Heap::export_extents(bytes)) {
    ranges.emplace_back(extent->range().start, extent->range().size);
  }
  return ranges;
}

bool is_own_classic(const at::Tensor& tensor) {
  const std::optional<BlockView> block = Heap::view(bytes_of_contiguous(tensor).start);
  return block && block->classic;
}

}  // namespace

void release_done_windows() {
  Runtime* made = find_runtime();
  if (Windows* all = made ? made->find_windows() : nullptr) all->release_done();
}

void bind_windows(py::module_& module) {
  module.def("add_window", &add_window);
  module.def("window_offer",
             [](int64_t number) { return py::bytes(windows().find(number)->offer()); });
  module.def("connect_window",
             [](int64_t number, uint32_t rank, const std::string& offer, double timeout) {
               with_window(number, [&](Window& window) {
                 window.connect(rank, offer, from_seconds(timeout));
               });
             });
  module.def("activate_window", [](int64_t number) { windows().activate(number); });
  module.def("close_window", [](int64_t number) { windows().close(number); });
  module.def("window_in_graphs", [](int64_t number) { return windows().in_graphs(number); });

  module.def("window_put", [](int64_t number, const at::Tensor& from, int64_t rank, size_t offset) {
    with_window(number,
                [&](Window& window) { window.put(rank, offset, bytes_of_contiguous(from)); });
  });
  module.def("window_signal", [](int64_t number, int64_t rank) {
    with_window(number, [rank](Window& window) { window.signal(rank); });
  });
  module.def("window_wait_signal", &wait_signal);
  module.def("window_storage", &remote_storage);
  module.def("extents_under", &extents_under);
  module.def("is_own_classic", &is_own_classic);
}

}  // namespace ipcrc
