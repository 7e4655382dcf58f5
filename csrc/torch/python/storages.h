// PyTorch storages on our blocks: new ones, and those that messages open.
#pragma once

#include <c10/core/Storage.h>

#include "ipc/node.h"
#include "runtime/process.h"

namespace ipcrc {

// This process's end of sharing, which this starts.
inline Node& node() {
  return runtime().node();
}

c10::Storage new_storage(size_t nbytes, int device_index);
// A new block of the host heap.
c10::DataPtr allocate_host_data(size_t nbytes);
// Whether it is CPU memory of ours, from a process that this one was forked from.
bool is_inherited(const c10::DataPtr& data);

// Where a storage's data lies. Empty for a storage that is not on the CPU or a CUDA device.
Range bytes_of(const c10::Storage& storage);
bool is_shareable(const c10::Storage& storage);

std::vector<Message> send_storages(std::span<const c10::Storage> storages, uint32_t reads,
                                   std::optional<Duration> ttl);
// Says that the calling thread sends only into a multiprocessing queue.
void mark_queue_thread();
// Whether no other thread has sent anything.
bool sent_only_into_queues();

// It can't be resized.
c10::Storage storage_for(std::unique_ptr<HoldRef> ref);
// A resize gives it memory of this process's own, and is a drop of the block.
c10::Storage received_storage_for(std::unique_ptr<HoldRef> ref);
// The same, unless this gave a storage for the same bytes before, and that still has them. So
// views that are sent one by one stay views, as in stock PyTorch. Needs the GIL.
c10::Storage shared_storage_for(std::unique_ptr<HoldRef> ref);

}  // namespace ipcrc
