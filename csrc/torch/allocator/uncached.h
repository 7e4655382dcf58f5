// What the allocator hands out while caching is off: each block is a cudaMalloc, whose bounds
// compute-sanitizer can check. No statistic counts them. Thread-safe.
#pragma once

#include <cstddef>

namespace ipcrc {

void* allocate_uncached(size_t size);
// Returns false if `pointer` is not such a block. Caching may be on again by then.
bool free_if_uncached(void* pointer) noexcept;

}  // namespace ipcrc
