// This process's node, and the devices as PyTorch numbers them.
#pragma once

#include <c10/core/Allocator.h>
#include <c10/core/Device.h>

#include "ipc/node.h"

namespace ipcrc {

// Called once, at import.
void configure(Settings settings);

// Made at first use, and again in a forked child. Never destroyed: tensors may be freed at any
// point of the exit, and no CUDA call may run from a static destructor.
Node& node();
Node* node_if_made();

// Node::empty_cache(), after giving up idle cuBLAS workspaces.
void empty_cache(PoolId only = kDefaultPool);

Driver& driver_at(int index);
c10::Device device_of(const Driver& driver);
// The device is the CPU, or a CUDA device with an index.
int index_of(c10::Device device);

}  // namespace ipcrc
