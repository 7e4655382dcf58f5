// What the process's limits on memory leave room for.
#pragma once

#include <cstddef>

namespace ipcrc::kv {

// `ulimit -v` in bytes, or SIZE_MAX.
size_t address_limit();
size_t addresses_in_use();

// How many more threads fit into a quarter of what `ulimit -v` and `ulimit -d` leave. A thread that
// starts and then finds no memory for its thread-local data ends the process.
size_t affordable_threads();

}  // namespace ipcrc::kv
