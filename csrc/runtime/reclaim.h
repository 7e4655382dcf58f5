// Getting memory back from every part of the runtime, from the cheapest way to the dearest.
#pragma once

#include "runtime/runtime.h"

namespace ipcrc {

// Retires the shared blocks that their holders have released. It makes no system call.
void catch_up(Runtime& runtime);
// Takes back all that is free to be, without waiting.
void collect(Runtime& runtime);
// The same, after waiting for the devices if this process has dropped blocks that they still use.
void collect_thoroughly(Runtime& runtime);
// Waits for the devices if there is need, and gives every wholly free extent back to its driver:
// those of `only`, if it is a private pool.
void empty_cache(Runtime& runtime, PoolId only = kDefaultPool);

// These three are for a thread that is allocating, perhaps between a look-up of its cuBLAS
// workspace and the launch that uses it.

// Frees what takes no waiting.
void reclaim_before_growing(Runtime& runtime, Heap& heap);
// Also waits briefly for what is about to be free, gives up caches, and releases free extents.
void reclaim_before_failing(Runtime& runtime, Heap& heap);
// The stock allocator has run out of memory on the heap's device.
void make_room_for_stock(Runtime& runtime, Heap& heap);

}  // namespace ipcrc
