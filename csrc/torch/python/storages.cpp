#include "torch/python/storages.h"

#include <c10/core/CPUAllocator.h>

#include "runtime/allocate.h"
#include "runtime/host_data.h"
#include "torch/compat/weak_storage.h"
#include "torch/current_region.h"
#include "torch/devices.h"

#ifdef IPCRC_WITH_CUDA
#include "torch/allocator/allocator.h"
#include "torch/allocator/blocks.h"
#endif

namespace ipcrc {
namespace {

thread_local bool is_queue_thread = false;
// Relaxed: it orders nothing.
std::atomic<bool> sent_outside_queues = false;

void end_hold_ref(void* context) noexcept {
  auto* ref = static_cast<HoldRef*>(context);
  // One that was inherited through a fork is the parent's to end.
  Node* own = find_node();
  if (own != nullptr && &ref->holder() == &own->holder()) delete ref;
}

void end_host_data(void* context) noexcept {
  drop_host_data(static_cast<HostData*>(context));
}

// The context is not the data, and so PyTorch never makes the storage copy-on-write, which would
// part it from the processes that have it.
c10::DataPtr host_data_at(Address start, HostData* data) {
  return {pointer_at(start), data, &end_host_data, c10::kCPU};
}

c10::DataPtr data_for(std::unique_ptr<HoldRef> ref) {
  const c10::Device device = device_of(ref->driver());
  const Address start = ref->bytes().start;
  if (device.is_cpu()) return host_data_at(start, make_host_data(std::move(ref)));
#ifdef IPCRC_WITH_CUDA
  relay_unless_installed();
#endif
  return {pointer_at(start), ref.release(), &end_hold_ref, device};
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
                                Placement::kRegistrable, CurrentRegion::for_our_calls());
    return storage_on(cuda_data(block, device.index()), nbytes, cuda_allocator().get());
  }
#endif
  return storage_on(allocate_host_data(nbytes), nbytes, allocator_of(device));
}

c10::DataPtr allocate_host_data(size_t nbytes) {
  if (nbytes == 0) return {nullptr, c10::kCPU};
  Heap& heap = runtime().heap(driver_at(Driver::kHostIndex));
  const Address block = allocate(runtime(), heap, nbytes, nullptr, Placement::kAnywhere,
                                 CurrentRegion::for_our_calls());
  return host_data_at(block, make_host_data(block));
}

bool is_inherited(const c10::DataPtr& data) {
  const HostData* ours = data.cast_context<HostData>(&end_host_data);
  return ours != nullptr && is_inherited(*ours);
}

Range bytes_of(const c10::Storage& storage) {
  if (!storage.device().is_cpu() && !storage.device().is_cuda()) return {};
  return {address_of(storage.data()), storage.nbytes()};
}

bool is_shareable(const c10::Storage& storage) {
  Runtime* made = find_runtime();
  const Range bytes = bytes_of(storage);
  return made != nullptr && bytes.size > 0 && made->can_send(bytes);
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

c10::Storage storage_for(std::unique_ptr<HoldRef> ref) {
  const size_t nbytes = ref->bytes().size;
  return storage_on(data_for(std::move(ref)), nbytes);
}

c10::Storage received_storage_for(std::unique_ptr<HoldRef> ref) {
  const size_t nbytes = ref->bytes().size;
  c10::DataPtr data = data_for(std::move(ref));
  c10::Allocator* allocator = allocator_of(data.device());
  return storage_on(std::move(data), nbytes, allocator);
}

c10::Storage shared_storage_for(std::unique_ptr<HoldRef> ref) {
  if (void* noted = ref->note()) {
    c10::Storage earlier = lock_weak_storage(noted);
    // One that has been resized lies elsewhere, since the block is still held.
    if (earlier && bytes_of(earlier) == ref->bytes() &&
        earlier.device() == device_of(ref->driver())) {
      HoldRef::undo(std::move(ref));
      return earlier;
    }
  }
  const HoldRef& kept = *ref;
  c10::Storage storage = received_storage_for(std::move(ref));
  kept.set_note(make_weak_storage(storage), &drop_weak_storage);
  return storage;
}

}  // namespace ipcrc
