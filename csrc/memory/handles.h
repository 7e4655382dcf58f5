// Owners of the driver's three resources: reserved addresses, extents' handles, and mappings.
#pragma once

#include <memory>

#include "driver/driver.h"

namespace ipcrc {

class Reservation {
 public:
  // Null if there is no such stretch of addresses left.
  static std::unique_ptr<Reservation> make(Driver& driver, size_t size, size_t alignment) {
    const auto start = driver.reserve(size, alignment);
    return std::unique_ptr<Reservation>(start ? new Reservation(driver, {*start, size}) : nullptr);
  }
  Reservation(const Reservation&) = delete;
  Reservation& operator=(const Reservation&) = delete;
  ~Reservation() { driver_.unreserve(range_); }

  Range range() const { return range_; }

 private:
  Reservation(Driver& driver, Range range) : driver_(driver), range_(range) {}

  Driver& driver_;
  const Range range_;
};

class OwnedHandle {
 public:
  OwnedHandle(Driver& driver, Driver::Handle handle) : driver_(driver), handle_(handle) {}
  OwnedHandle(const OwnedHandle&) = delete;
  OwnedHandle& operator=(const OwnedHandle&) = delete;
  ~OwnedHandle() { driver_.release(handle_); }

  Driver& driver() const { return driver_; }
  Driver::Handle get() const { return handle_; }

 private:
  Driver& driver_;
  const Driver::Handle handle_;
};

// An extent mapped for its device and that device's peers.
class Mapping {
 public:
  Mapping(const OwnedHandle& handle, Range range) : driver_(handle.driver()), range_(range) {
    driver_.map(range, handle.get());
    try {
      driver_.grant(range);
    } catch (...) {
      driver_.unmap(range);
      throw;
    }
  }
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;
  ~Mapping() {
    driver_.forget_grant(range_);
    driver_.unmap(range_);
  }

  Driver& driver() const { return driver_; }
  Range range() const { return range_; }

 private:
  Driver& driver_;
  const Range range_;
};

}  // namespace ipcrc
