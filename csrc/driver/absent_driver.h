// Stands for a device that this process does not use. It can keep the descriptors of memory there,
// and hand them on, but it maps none. So it needs no CUDA, and has no context.
#pragma once

#include "driver/host_driver.h"

namespace ipcrc {

class AbsentDriver final : public HostDriver {
 public:
  AbsentDriver(int index, const Uuid& uuid) : HostDriver(index, uuid) {}

  bool is_absent() const override { return true; }
  Handle import_handle(const Descriptor&) override { return 0; }
  void map(Range, Handle) override {}
  void release(Handle) noexcept override {}
};

}  // namespace ipcrc
