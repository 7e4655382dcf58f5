// An allocation on a device, and what it tries, in order, when no cached block will do.
#pragma once

#include "runtime/out_of_memory.h"
#include "runtime/runtime.h"

namespace ipcrc {

Address allocate_slowly(Runtime& runtime, Heap& heap, const Request& request);

// `bytes` is not 0. The block may be the stock allocator's. Throws OutOfMemory once nothing more
// can be reclaimed.
inline Address allocate(Runtime& runtime, Heap& heap, size_t bytes, StreamHandle stream,
                        Placement placement = Placement::kAnywhere,
                        const Region& region = kDefaultRegion) {
  if (placement == Placement::kAnywhere) [[likely]] {
    if (const Address address = heap.allocate_cached(bytes, stream, region)) return address;
  }
  return allocate_slowly(runtime, heap, heap.request_for(bytes, stream, placement, region));
}

}  // namespace ipcrc
