// The runtime of this process.
//
// A forked child shares its parent's extents and has none of its threads. It leaks the parent's
// runtime, so that it releases nothing of the parent's, and makes its own when it needs one.
#pragma once

#include "runtime/runtime.h"

namespace ipcrc {

// Called once, at import.
void configure_runtime(Settings settings, std::unique_ptr<Platform> (*make_platform)());

// Never destroyed: no CUDA call may run from a static destructor.
Runtime& runtime();
Runtime* find_runtime();

inline Node* find_node() {
  Runtime* made = find_runtime();
  return made ? made->find_node() : nullptr;
}

}  // namespace ipcrc
