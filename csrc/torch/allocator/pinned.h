// The pinned heap as PyTorch's allocator of host memory for CUDA.
#pragma once

#include "pinned/pinned_stats.h"

namespace ipcrc {

// Takes over from the allocator in charge, once. It creates no CUDA context.
void install_pinned();
bool is_pinned_installed();
// That of whichever allocator is in charge.
void empty_pinned_cache();

// These are of our memory alone.
PinnedStats pinned_stats();
void set_pinned_idle_limit(size_t bytes);

}  // namespace ipcrc
