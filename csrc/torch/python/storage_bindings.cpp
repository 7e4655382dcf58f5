// The native half of torch_ipcrc/_host_memory.py, which decides whether a CPU storage may move.
#include <cstring>

#include "torch/python/bindings.h"
#include "torch/python/storages.h"

namespace ipcrc {
namespace {

// Getting the GIL back from a busy thread takes longer than copying this much.
constexpr size_t kShortCopy = kMiB / 4;

// The caller keeps other threads from moving the storage meanwhile.
void move_to_host_heap(const c10::Storage& storage) {
  const size_t nbytes = storage.nbytes();
  const auto release_if_long = [nbytes] {
    return nbytes > kShortCopy ? std::make_unique<GilRelease>() : nullptr;
  };
  c10::StorageImpl& impl = *storage.unsafeGetStorageImpl();
  const bool was_resizable = impl.resizable();
  // From the start, since a resize would free what is being copied.
  impl.set_resizable(false);
  c10::DataPtr data;
  try {
    const auto release = release_if_long();
    data = allocate_host_data(nbytes);
    // The mutable data, because a copy-on-write storage must stop being one before it is moved.
    std::memcpy(data.get(), storage.mutable_data(), nbytes);
  } catch (...) {
    impl.set_resizable(was_resizable);
    throw;
  }
  c10::DataPtr former = storage.set_data_ptr(std::move(data));
  const auto release = release_if_long();
  former.clear();
}

}  // namespace

void make_shareable(const std::vector<c10::Storage>& storages) {
  if (storages.empty()) return;
  py::module_::import("torch_ipcrc._sharing._host_memory").attr("make_shareable")(storages);
}

void bind_storages(py::module_& module) {
  module.def("move_to_host_heap", &move_to_host_heap);
  module.def("is_inherited",
             [](const c10::Storage& storage) { return is_inherited(storage.data_ptr()); });
}

}  // namespace ipcrc
