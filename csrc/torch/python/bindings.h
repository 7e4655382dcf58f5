// The parts of the module that torch_ipcrc/_native.pyi describes. Whatever may wait does so without
// the GIL.
#pragma once

#include <torch/csrc/utils/pybind.h>
#include <unistd.h>

#include "ipc/node.h"
#include "ipc/wire/ticket.h"
#include "torch/python/storages.h"

namespace ipcrc {

namespace py = pybind11;

// Python ends a daemon thread that asks for the GIL during the exit, by unwinding its stack.
// Through a destructor that would abort the process, so such a thread stays here instead.
class GilRelease {
 public:
  GilRelease() : state_(PyEval_SaveThread()) {}
  GilRelease(const GilRelease&) = delete;
  GilRelease& operator=(const GilRelease&) = delete;
  ~GilRelease() {
    try {
      PyEval_RestoreThread(state_);
    } catch (...) {
      while (true) ::pause();
    }
  }

 private:
  PyThreadState* const state_;
};

using WithoutGil = py::call_guard<GilRelease>;

// Null unless `object` is a dense Tensor or Parameter that a storage and a geometry describe.
const at::Tensor* plain_tensor(py::handle object);
Geometry geometry_of(const at::Tensor& tensor);
// Whether it is dense, and has elements beyond its storage, as after a resize of that to 0.
bool lacks_memory(const at::Tensor& tensor);
// The flags of TensorRecord for its lazy conjugation and negation.
uint32_t lazy_bits_of(const at::Tensor& tensor);
// Throws BadMessage unless a plain tensor can have this type and geometry on so many bytes.
void check_tensor(at::ScalarType dtype, const Geometry& geometry, uint32_t flags, size_t nbytes);
// For what has passed that check. The flags are those of TensorRecord.
py::object make_tensor(c10::Storage storage, at::ScalarType dtype, const Geometry& geometry,
                       uint32_t flags);

// The structure that a checked tree describes, on these storages.
py::object build_tree(std::string_view tree, std::span<const c10::Storage> storages);

// As receive(), but it spends no read. See Opening for `region`.
py::object open_unspent_ticket(const Ticket& ticket, double timeout, const Region* region);

// Moves CPU storages into the host heap, for all of their tensors, or else says why it moves none.
// Needs the GIL, and releases it for a long copy.
void make_shareable(const std::vector<c10::Storage>& storages);
inline void make_shareable(const c10::Storage& storage) {
  make_shareable(std::vector{storage});
}

// Starts CUDA if they need it.
void start_cuda_for(std::span<const Message> messages);
// The same, and opens them without the GIL.
std::vector<std::unique_ptr<HoldRef>> open_messages(std::span<const Message> messages,
                                                    double timeout,
                                                    std::optional<int> device_index = std::nullopt);

inline py::object checked_object(PyObject* object) {
  if (object == nullptr) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(object);
}

inline py::object structure_function(const char* name) {
  return py::module_::import("torch_ipcrc._sharing._structure").attr(name);
}

inline std::optional<Duration> from_optional_seconds(std::optional<double> seconds) {
  return seconds ? std::optional(from_seconds(*seconds)) : std::nullopt;
}

void release_done_windows();

// Why the CUDA allocator can't be installed on this build of PyTorch, if a check says so.
std::optional<std::string> install_obstacle();

void bind_checks(py::module_& module);
void bind_publications(py::module_& module);
void bind_reducers(py::module_& module);
void bind_share(py::module_& module);
void bind_receive(py::module_& module);
void bind_sleep(py::module_& module);
void bind_storages(py::module_& module);
void bind_survey(py::module_& module);
void bind_windows(py::module_& module);
// Only with a CUDA build of torch.
void bind_cuda(py::module_& module);
void bind_memory_saver(py::module_& module);
void bind_stream_order(py::module_& module);

}  // namespace ipcrc
