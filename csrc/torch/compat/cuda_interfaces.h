// Whether PyTorch's allocator interfaces are those that we implement.
#pragma once

#include "torch/compat/check.h"

namespace ipcrc {

// Without this one, neither the allocator nor the relay may be put in charge.
extern Check allocator_interface_check;
// These fail when a new version adds a virtual function.
extern Check allocator_virtuals_check;
extern Check pinned_virtuals_check;

}  // namespace ipcrc
