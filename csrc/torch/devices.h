// The devices as PyTorch numbers them.
#pragma once

#include <c10/core/Device.h>

#include "driver/host_driver.h"
#include "runtime/process.h"

namespace ipcrc {

// That of a build of torch without CUDA, and the base of allocator/platform.h.
class HostPlatform : public Platform {
 public:
  Driver* find_driver(const Uuid& device) override {
    return device == host_.uuid() ? &host_ : nullptr;
  }
  Driver& driver_at(int index) override {
    if (index == Driver::kHostIndex) return host_;
    throw std::invalid_argument("this build of torch has no CUDA. Use device=\"cpu\".");
  }

 private:
  HostDriver host_;
};

inline Driver& driver_at(int index) {
  return runtime().platform().driver_at(index);
}

inline c10::Device device_of(const Driver& driver) {
  if (driver.index() == Driver::kHostIndex) return c10::kCPU;
  return {c10::kCUDA, static_cast<c10::DeviceIndex>(driver.index())};
}

// The device is the CPU, or a CUDA device with an index.
inline int index_of(c10::Device device) {
  return device.is_cpu() ? Driver::kHostIndex : device.index();
}

}  // namespace ipcrc
