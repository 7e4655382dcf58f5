// Tells every part of the runtime when a capture begins or ends, and when a private pool goes.
//
// PyTorch says so by routing allocations to a pool. Only these functions hear of it: they write the
// record of captures, and then have the parts catch up with it.
#pragma once

#include "runtime/runtime.h"

namespace ipcrc {

// See PrivatePools for these three.
void begin_route(Runtime& runtime, Heap& heap, PoolId pool, PrivatePools::Filter filter);
bool end_route(Runtime& runtime, Heap& heap, PoolId pool);
void release_pool(Runtime& runtime, Heap& heap, PoolId pool);

// Records the fences that were put off during a capture.
void resume_after_capture(Runtime& runtime);
// For a caller that is about to account for every live block of `pool`, as a checkpoint does.
void free_workspaces_into_pool(Runtime& runtime, Heap& heap, PoolId pool);

}  // namespace ipcrc
