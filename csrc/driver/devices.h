// The devices that a process can see, and state that it keeps for each.
#pragma once

#include <array>

#include "driver/driver.h"
#include "os/lazy.h"

namespace ipcrc {

// The host, and as many GPUs as PyTorch can number.
inline constexpr size_t kMostDevices = 129;

class Devices {
 public:
  virtual ~Devices() = default;

  // Null if this process can't see the device.
  virtual Driver* find_driver(const Uuid& device) = 0;
  // Throws if there is no such device.
  virtual Driver& driver_at(int index) = 0;
};

// A T for each device that has needed one. Thread-safe.
template <class T, LockRank kRank = LockRank::kStarting>
class PerDevice {
 public:
  T* find(int index) const { return entries_.at(index - Driver::kHostIndex).get(); }

  template <class Make>
  T& find_or(int index, Make make) {
    return entries_.at(index - Driver::kHostIndex).get_or(make);
  }

  std::vector<T*> all() const {
    std::vector<T*> made;
    for (const auto& entry : entries_) {
      if (T* one = entry.get()) made.push_back(one);
    }
    return made;
  }

 private:
  std::array<Lazy<T, kRank>, kMostDevices> entries_;
};

}  // namespace ipcrc
