// Addresses that are reserved on a device, with nothing mapped at them yet.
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

}  // namespace ipcrc
