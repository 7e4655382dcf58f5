#include "torch/storages.h"

#include <cstring>

#include "torch/runtime.h"

#ifdef IPCRC_WITH_CUDA
#include "torch/cuda_allocator.h"
#include "torch/cuda_blocks.h"
#include "torch/stock_relay.h"
#endif

namespace ipcrc {
namespace {

// The context of a host block is not its data, as it is not for PyTorch's own shared memory. That
// keeps copy-on-write from it, which would part the storage from the processes that have it.
constexpr size_t kContextOffset = 1;

void free_on_host(void* context) noexcept {
  try {
    Heap::free(address_of(context) - kContextOffset);
  } catch (...) {
    // The block is never reused, which is safe.
  }
}

c10::DataPtr allocate_on_host(size_t nbytes) {
  if (nbytes == 0) return {nullptr, c10::kCPU};
  const Address block = node().heap(driver_at(Driver::kHostIndex)).allocate(nbytes, nullptr);
  return {pointer_at(block), pointer_at(block + kContextOffset), &free_on_host, c10::kCPU};
}

void end_lease(void* context) noexcept {
  auto* lease = static_cast<Lease*>(context);
  // One that was inherited through a fork is the parent's to end.
  if (&lease->node() == node_if_made()) delete lease;
}

// Without an allocator it can't be resized, which would take it away from the shared memory.
c10::Storage storage_on(c10::DataPtr data, size_t nbytes, c10::Allocator* allocator = nullptr) {
  return {c10::Storage::use_byte_size_t(), nbytes, std::move(data), allocator,
          allocator != nullptr};
}

}  // namespace

c10::Storage new_storage(size_t nbytes, int device_index) {
  [[maybe_unused]] const c10::Device device = device_of(driver_at(device_index));
#ifdef IPCRC_WITH_CUDA
  if (device.is_cuda()) {
    relay_unless_installed();
    const c10::DeviceGuard guard(device);
    void* block = allocate_cuda(allocating_device(), nbytes, c10::cuda::getCurrentCUDAStream(),
                                Placement::kRegistrable);
    return storage_on(cuda_data(block, device.index()), nbytes, cuda_allocator().get());
  }
#endif
  return storage_on(allocate_on_host(nbytes), nbytes);
}

Range bytes_of(const c10::Storage& storage) {
  if (!storage.device().is_cpu() && !storage.device().is_cuda()) return {};
  return {address_of(storage.data()), storage.nbytes()};
}

bool is_shareable(const c10::Storage& storage) {
  Node* node = node_if_made();
  const Range bytes = bytes_of(storage);
  return node != nullptr && bytes.size > 0 && node->can_send(bytes);
}

void make_shareable(const c10::Storage& storage) {
  c10::DataPtr data = allocate_on_host(storage.nbytes());
  std::memcpy(data.get(), storage.data(), storage.nbytes());
  storage.set_data_ptr_noswap(std::move(data));
  storage.unsafeGetStorageImpl()->set_resizable(false);
}

std::vector<Message> send_storages(std::span<const c10::Storage> storages, uint32_t reads,
                                   std::optional<Duration> ttl) {
  std::vector<Node::Outgoing> outgoing;
  outgoing.reserve(storages.size());
  for (const c10::Storage& storage : storages) {
    // A receiver may write, so a copy-on-write storage must get its own copy now.
    storage.mutable_data();
    outgoing.push_back({bytes_of(storage), &driver_at(index_of(storage.device()))});
  }
  return node().send(outgoing, reads, ttl);
}

c10::Storage storage_for(std::unique_ptr<Lease> lease) {
  const Range bytes = lease->bytes();
  const c10::Device device = device_of(lease->driver());
#ifdef IPCRC_WITH_CUDA
  if (device.is_cuda()) relay_unless_installed();
#endif
  return storage_on({pointer_at(bytes.start), lease.release(), &end_lease, device}, bytes.size);
}

c10::Storage shared_storage_for(std::unique_ptr<Lease> lease) {
  namespace weak = c10::raw::weak_intrusive_ptr;
  if (auto* noted = static_cast<c10::StorageImpl*>(lease->note())) {
    c10::Storage earlier(c10::intrusive_ptr<c10::StorageImpl>::reclaim(weak::lock(noted)));
    if (earlier && earlier.data_ptr().get_deleter() == &end_lease &&
        bytes_of(earlier) == lease->bytes() && earlier.device() == device_of(lease->driver())) {
      Lease::undo(std::move(lease));
      return earlier;
    }
  }
  const Lease& kept = *lease;
  c10::Storage storage = storage_for(std::move(lease));
  kept.set_note(c10::raw::intrusive_ptr::make_weak(storage.unsafeGetStorageImpl()),
                [](void* note) { weak::decref(static_cast<c10::StorageImpl*>(note)); });
  return storage;
}

}  // namespace ipcrc
