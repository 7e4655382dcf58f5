// Finds a preloaded library that takes over cudaMalloc, as torch_memory_saver does.
#pragma once

#include <optional>
#include <string>

namespace ipcrc {

// The library's path. It would see none of our mapped memory, which is not from cudaMalloc.
const std::optional<std::string>& cuda_malloc_hook();

// From now on torch_memory_saver's library is not such a hook, since our regions do its work.
void accept_memory_saver_hook();

}  // namespace ipcrc
