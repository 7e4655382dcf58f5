// Host memory that GPUs can reach. Each extent is one mapping, registered as a whole.
#pragma once

#include "driver/host_driver.h"

namespace ipcrc {

inline constexpr size_t kHugePage = 2 * kMiB;

class PinnedDriver final : public HostDriver {
 public:
  // Memory that one GPU has attached is pinned for all.
  explicit PinnedDriver(Streams& gpu) : gpu_(gpu) {}

  Capacity capacity() override;
  size_t granularity() override;
  // The memory is made by map(), so this only says whether there is enough.
  std::optional<Handle> create(size_t size) override;
  void release(Handle) noexcept override {}
  // The range starts on a huge page.
  void map(Range range, Handle handle) override;
  // Unlike other drivers', this waits: see Streams::detach().
  void unmap(Range range) noexcept override;

 private:
  Streams& gpu_;
};

}  // namespace ipcrc
