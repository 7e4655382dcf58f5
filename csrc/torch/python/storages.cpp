#include "torch/python/storages.h"

#include <c10/core/CPUAllocator.h>

#include "torch/process.h"
#include "torch/python/host_data.h"

#ifdef IPCRC_WITH_CUDA
#include "torch/allocator/allocator.h"
#include "torch/allocator/blocks.h"
#include "torch/allocator/stock_relay.h"
#endif

namespace ipcrc {
namespace {

thread_local bool is_queue_thread = false;
// Relaxed: it orders nothing.
std::atomic<bool> sent_outside_queues = false;

void end_lease(void* context) noexcept {
  auto* lease = static_cast<HoldRef*>(context);
  // One that was inherited through a fork is the parent's to end.
  if (&lease->node() == node_if_made()) delete lease;
}

c10::DataPtr data_for(std::unique_ptr<HoldRef> lease) {
  const c10::Device device = device_of(lease->driver());
  if (device.is_cpu()) return host_data_for(std::move(lease));
#ifdef IPCRC_WITH_CUDA
  relay_unless_installed();
#endif
  void* start = pointer_at(lease->bytes().start);
  return {start, lease.release(), &end_lease, device};
}

// Where the device's ordinary tensors come from.
c10::Allocator* allocator_of([[maybe_unused]] c10::Device device) {
#ifdef IPCRC_WITH_CUDA
  if (device.is_cuda()) return cca::get();
#endif
  return c10::GetCPUAllocator();
}

// Without an allocator it can't be resized.
c10::Storage storage_on(c10::DataPtr data, size_t nbytes, c10::Allocator* allocator = nullptr) {
  return {c10::Storage::use_byte_size_t(), nbytes, std::move(data), allocator,
          allocator != nullptr};
}

}  // namespace

c10::Storage new_storage(size_t nbytes, int device_index) {
  const c10::Device device = device_of(driver_at(device_index));
#ifdef IPCRC_WITH_CUDA
  if (device.is_cuda()) {
    relay_unless_installed();
    const c10::DeviceGuard guard(device);
    void* block = allocate_cuda(allocating_device(), nbytes, c10::cuda::getCurrentCUDAStream(),
                                Placement::kRegistrable);
    return storage_on(cuda_data(block, device.index()), nbytes, cuda_allocator().get());
  }
#endif
  return storage_on(allocate_host_data(nbytes), nbytes, allocator_of(device));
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

std::vector<Message> send_storages(std::span<const c10::Storage> storages, uint32_t reads,
                                   std::optional<Duration> ttl) {
  std::vector<Node::Outgoing> outgoing;
  outgoing.reserve(storages.size());
  for (const c10::Storage& storage : storages) {
    // A receiver may write, so a copy-on-write storage must get its own copy now.
    storage.mutable_data();
    outgoing.push_back({bytes_of(storage), &driver_at(index_of(storage.device()))});
  }
  if (!is_queue_thread) sent_outside_queues.store(true, std::memory_order_relaxed);
  return node().send(outgoing, reads, ttl);
}

void mark_queue_thread() {
  is_queue_thread = true;
}

bool sent_only_into_queues() {
  return !sent_outside_queues.load(std::memory_order_relaxed);
}

c10::Storage storage_for(std::unique_ptr<HoldRef> lease) {
  const size_t nbytes = lease->bytes().size;
  return storage_on(data_for(std::move(lease)), nbytes);
}

c10::Storage received_storage_for(std::unique_ptr<HoldRef> lease) {
  const size_t nbytes = lease->bytes().size;
  c10::DataPtr data = data_for(std::move(lease));
  c10::Allocator* allocator = allocator_of(data.device());
  return storage_on(std::move(data), nbytes, allocator);
}

c10::Storage shared_storage_for(std::unique_ptr<HoldRef> lease) {
  namespace weak = c10::raw::weak_intrusive_ptr;
  if (auto* noted = static_cast<c10::StorageImpl*>(lease->note())) {
    c10::Storage earlier(c10::intrusive_ptr<c10::StorageImpl>::reclaim(weak::lock(noted)));
    // One that has been resized lies elsewhere, since the block is still held.
    if (earlier && bytes_of(earlier) == lease->bytes() &&
        earlier.device() == device_of(lease->driver())) {
      HoldRef::undo(std::move(lease));
      return earlier;
    }
  }
  const HoldRef& kept = *lease;
  c10::Storage storage = received_storage_for(std::move(lease));
  kept.set_note(c10::raw::intrusive_ptr::make_weak(storage.unsafeGetStorageImpl()),
                [](void* note) { weak::decref(static_cast<c10::StorageImpl*>(note)); });
  return storage;
}

}  // namespace ipcrc
