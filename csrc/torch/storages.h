// PyTorch storages on our blocks: new ones, and those that messages open.
#pragma once

#include <c10/core/Storage.h>

#include "share/node.h"

namespace ipcrc {

c10::Storage new_storage(size_t nbytes, int device_index);

// Where a storage's data lies. Empty for a storage that is not on the CPU or a CUDA device.
Range bytes_of(const c10::Storage& storage);
bool is_shareable(const c10::Storage& storage);
// Moves a CPU storage's data into the host heap, for all of its tensors.
void make_shareable(const c10::Storage& storage);

std::vector<Message> send_storages(std::span<const c10::Storage> storages, uint32_t reads,
                                   std::optional<Duration> ttl);
std::vector<c10::Storage> open_storages(std::span<const Message> messages, Duration timeout,
                                        std::optional<int> device_index);

}  // namespace ipcrc
