// A device's calls for classic memory: that of cudaMalloc, at addresses of the driver's choice. It
// can't merge, move or sleep, and every library accepts it.
#pragma once

#include <array>
#include <optional>

#include "os/units.h"

namespace ipcrc {

// Opens one allocation in another process, for as long as its owner lives.
using ClassicHandle = std::array<char, 64>;

// Thread-safe.
class ClassicCalls {
 public:
  virtual ~ClassicCalls() = default;

  // Nothing if the memory has run out.
  virtual std::optional<Address> allocate(size_t size) = 0;
  virtual ClassicHandle handle_of(Address start) = 0;
  virtual Address open(const ClassicHandle& handle) = 0;
  // These two wait for the device's running kernels.
  virtual void free(Address start) noexcept = 0;
  virtual void close(Address start) noexcept = 0;

  // Lets another GPU's kernels use all of it, later and opened allocations too.
  virtual void let_in(int peer_index) = 0;
};

}  // namespace ipcrc
