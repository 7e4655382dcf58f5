// Reads from the disk. A fault in a shard's map reads one page and waits for it, so whoever needs
// many pages asks for all of them first.
#pragma once

#include <cstddef>
#include <span>

namespace ipcrc::kv {

// Starts to read those pages of a map that are not in the page cache, and does not wait for them.
void prefetch(std::span<const std::byte> bytes);

// Reads a file's first pages into the page cache, and none after them.
void load_first_pages(int file, size_t pages);

// Whether this thread has read from the disk since it last asked. Asking often costs only a look at
// the clock.
bool has_waited_for_disk();

}  // namespace ipcrc::kv
