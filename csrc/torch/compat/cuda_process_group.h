// Recognizes the calls that PyTorch's NCCL process groups make to the allocator.
//
// A group registers with NCCL the segments of a snapshot, and then follows SEGMENT_ALLOC and
// SEGMENT_FREE through a trace tracker. From 2.15 on every group does that. It ignores
// SEGMENT_UNMAP, so it must not see a segment that merges: the registration would outlive the
// memory, and collectives would use it for whatever is mapped there next.
#pragma once

#include "torch/compat/check.h"

namespace ipcrc {

extern Check process_group_check;

// Whether such a group has made the call that returns to `caller`, which is on this thread's stack.
bool is_nccl_process_group(const void* caller);

}  // namespace ipcrc
