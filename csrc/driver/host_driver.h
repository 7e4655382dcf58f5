// CPU memory that can be shared: each extent is a memory file.
#pragma once

#include "driver/driver.h"

namespace ipcrc {

class HostDriver : public Driver {
 public:
  HostDriver() : Driver(kHostIndex, Uuid{}) {}

  Streams* streams() override { return nullptr; }
  Capacity capacity() override;
  size_t granularity() override { return 2 * kMiB; }
  std::optional<Address> reserve(size_t size, size_t alignment) override;
  std::optional<Handle> create(size_t size) override;
  Descriptor export_handle(Handle handle) override;
  Handle import_handle(const Descriptor& file) override;
  void map(Range range, Handle handle) override;
  void unreserve(Range range) noexcept override;
  void release(Handle handle) noexcept override;
  void unmap(Range range) noexcept override;
  void discard(Range range) noexcept override;

 protected:
  HostDriver(int index, const Uuid& uuid) : Driver(index, uuid) {}

  void open_for_self(Range) override {}
  bool can_reach(const Driver&) override { return false; }
};

}  // namespace ipcrc
