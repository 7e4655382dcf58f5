// For a process in which another allocator is in charge, but that has some CUDA memory of ours.
//
// That allocator ignores record_stream for memory that is not its own, and tells nobody of
// captures. The relay stands in front of it, passes every call on, and lets us hear of those.
#pragma once

namespace ipcrc {

// Call this once, when CUDA is initialised.
void install_relay();

}  // namespace ipcrc
