// One physical allocation from the driver: the unit that is mapped, exported and released.
#pragma once

#include <atomic>
#include <bit>

#include "driver/mapping.h"

namespace ipcrc {

// Never used twice in a process, so a holder can tell a new extent from one that was there before.
using ExtentId = uint64_t;

class Extent {
 public:
  // Takes over `handle`, and maps it at `range`.
  Extent(Driver& driver, Driver::Handle handle, Range range)
      : handle_(driver, handle), mapping_(handle_, range) {}

  ExtentId id() const { return id_; }
  Range range() const { return mapping_.range(); }
  Descriptor export_file() const { return handle_.driver().export_handle(handle_.get()); }

 private:
  // Relaxed: it orders nothing.
  static inline std::atomic<ExtentId> last_id_ = 0;

  const ExtentId id_ = last_id_.fetch_add(1, std::memory_order_relaxed) + 1;
  const OwnedHandle handle_;
  const Mapping mapping_;
};

// A fingerprint of the extents under a block, in the order of their addresses. It has a fixed size,
// and lets a holder check its cached mappings without asking the owner.
struct Layout {
  uint64_t hash = 0;

  void add(ExtentId id) { hash = std::rotl((hash ^ id) * 0x9e3779b97f4a7c15, 29); }
  bool operator==(const Layout&) const = default;
};

}  // namespace ipcrc
