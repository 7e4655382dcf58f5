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
  // It waits for the device's running kernels.
  virtual void free(Address start) noexcept = 0;

  // For this device's kernels, whichever device has the memory. Earlier closes are finished first.
  virtual Address open(const ClassicHandle& handle) = 0;
  // It returns within a moment. On a busy device the close ends later, after the running kernels.
  virtual void close(Address start) noexcept = 0;
  virtual void finish_closes(Time deadline) = 0;

  // Lets another GPU's kernels use this device's allocations, later ones too.
  virtual void let_in(int peer_index) = 0;
};

}  // namespace ipcrc
