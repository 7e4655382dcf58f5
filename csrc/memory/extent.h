// One physical allocation from the driver: the unit that is mapped, exported and released.
#pragma once

#include <atomic>
#include <bit>

#include "memory/handles.h"

namespace ipcrc {

// Never used twice in a process, so a holder can tell a new extent from one that was there before.
using ExtentId = uint64_t;

class Extent {
 public:
  Extent(std::shared_ptr<const OwnedHandle> handle, Range range)
      : handle_(std::move(handle)), mapping_(*handle_, range) {}

  // The same memory at another address, with a new id. It lives as long as either.
  std::shared_ptr<Extent> mapped_again_at(Address start) const {
    return std::make_shared<Extent>(handle_, Range{start, range().size});
  }

  ExtentId id() const { return id_; }
  Range range() const { return mapping_.range(); }
  Descriptor export_file() const { return handle_->driver().export_handle(handle_->get()); }

  // Whether a peer may have it mapped. Guarded by its stream's lock.
  bool exported = false;
  // The foreign captures that have had a block in it. Guarded by the same lock.
  std::vector<Streams::CaptureId> foreign_captures;

 private:
  // Relaxed: it orders nothing.
  static inline std::atomic<ExtentId> last_id_ = 0;

  const ExtentId id_ = last_id_.fetch_add(1, std::memory_order_relaxed) + 1;
  const std::shared_ptr<const OwnedHandle> handle_;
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
