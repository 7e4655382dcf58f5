// Makes a device's extents: how large they are, and whether the limit allows them.
#pragma once

#include <atomic>
#include <memory>

#include "heap/extent.h"

namespace ipcrc {

class Supply {
 public:
  explicit Supply(Driver& driver);

  Driver& driver() const { return driver_; }
  size_t total() const { return total_; }

  // The most that may be reserved. Relaxed: neither count publishes anything.
  size_t limit() const { return limit_.load(std::memory_order_relaxed); }
  void set_limit(size_t bytes) { limit_.store(bytes, std::memory_order_relaxed); }
  bool allows(size_t bytes) const {
    return reserved_.load(std::memory_order_relaxed) + bytes <= limit();
  }

  // The next extent for a pool that has `pool_size` and lacks `shortfall`, mapped at the start of
  // `hole`. It may be smaller than the shortfall. Null if there is no memory.
  std::shared_ptr<Extent> make(Range hole, size_t shortfall, size_t pool_size);

 private:
  std::shared_ptr<Extent> make_exactly(Range range);

  Driver& driver_;
  const size_t granularity_;
  const size_t total_;
  std::atomic<size_t> limit_;
  std::atomic<size_t> reserved_ = 0;
};

}  // namespace ipcrc
