// The DataPtr of a CPU storage on our memory. A forked child maps the same pages, and has no hold
// of its own on them. So what is dropped here is kept for as long as a child may still use it.
#pragma once

#include <c10/core/Allocator.h>

#include "ipc/node.h"

namespace ipcrc {

// A new block of the host heap.
c10::DataPtr allocate_host_data(size_t nbytes);
c10::DataPtr host_data_for(std::unique_ptr<HoldRef> lease);
// Whether one of those two made it in a process that this one was forked from.
bool is_inherited(const c10::DataPtr& data);

}  // namespace ipcrc
