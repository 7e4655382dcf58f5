// A fixed range of addresses, and whatever backs it now: the unit that is mapped, exported and
// released. Not thread-safe.
#pragma once

#include <atomic>
#include <bit>
#include <utility>
#include <vector>

#include "driver/streams.h"
#include "memory/backing.h"

namespace ipcrc {

// Names one backing at one address, and is never used twice in a process. So a holder can tell
// whether the memory that it has mapped is still what the owner has there. The exception is an
// extent that sleeps together with its holders: it keeps its id, and they all change backings.
using ExtentId = uint64_t;

class Extent {
 public:
  // `range` is reserved, and stays so for as long as the extent lives.
  explicit Extent(Range range) : range_(range) {}
  Extent(Range range, std::shared_ptr<Backing> backing) : range_(range) {
    back(std::move(backing));
  }
  Extent(const Extent&) = delete;
  Extent& operator=(const Extent&) = delete;
  ~Extent() { unback(); }

  // Any thread may ask. Relaxed: it orders nothing.
  ExtentId id() const { return id_.load(std::memory_order_relaxed); }
  static ExtentId newest_id() { return last_id_.load(std::memory_order_relaxed); }
  Range range() const { return range_; }
  // Null while there is no memory at its addresses.
  const std::shared_ptr<Backing>& backing() const { return backing_; }

  // Unmaps the backing and hands it over. No queued work may use the range.
  std::shared_ptr<Backing> unback() noexcept {
    if (backing_) backing_->unmap(range_);
    return std::exchange(backing_, nullptr);
  }
  // Maps `backing` in place of the present one. If that throws, the extent has none.
  void back(std::shared_ptr<Backing> backing) {
    back_as_before(std::move(backing));
    id_.store(last_id_.fetch_add(1, std::memory_order_relaxed) + 1, std::memory_order_relaxed);
  }
  // The same, and it keeps its id.
  void back_as_before(std::shared_ptr<Backing> backing) {
    unback();
    backing->map(range_);
    backing_ = std::move(backing);
  }

  // These are for its heap, under the lock of its stream.

  // From just before it loses its backing in a sleep, until just after it has a new one.
  bool asleep = false;
  // It does not sleep while this lives: see Heap::keep_awake().
  std::weak_ptr<void> keeper;
  // Whether a peer may have it mapped.
  bool exported = false;
  // The foreign captures that have had a block in it.
  std::vector<Streams::CaptureId> foreign_captures;

 private:
  // Relaxed: it orders nothing.
  static inline std::atomic<ExtentId> last_id_ = 0;

  std::atomic<ExtentId> id_ = 0;
  const Range range_;
  std::shared_ptr<Backing> backing_;
};

// A fingerprint of the extents under a block, in the order of their addresses. It has a fixed size,
// and lets a holder check its cached mappings without asking the owner.
struct Layout {
  uint64_t hash = 0;

  void add(ExtentId id) { hash = std::rotl((hash ^ id) * 0x9e3779b97f4a7c15, 29); }
  bool operator==(const Layout&) const = default;
};

}  // namespace ipcrc
