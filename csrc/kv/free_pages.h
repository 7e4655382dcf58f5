// Tells a shard that was cut short from one that only ends early.
//
// LMDB counts pages that it has freed before ever writing them, so a sound file may lack its last
// pages. LMDB's own cursors can't list the free pages of a file that may be damaged: they read
// through the map, where a missing page is SIGBUS. So this reads that one tree with pread.
#pragma once

#include <cstddef>

namespace ipcrc::kv {

// Whether the pages from `first` to `last` of this LMDB 0.9 file are free after transaction `txn`.
bool are_last_pages_free(int file, size_t page_size, size_t txn, size_t first, size_t last);

}  // namespace ipcrc::kv
