// What a heap tells sharing. It holds no stream's lock when it does.
#pragma once

#include <span>

#include "heap/block.h"
#include "memory/extent.h"

namespace ipcrc {

class SharingHooks {
 public:
  virtual ~SharingHooks() = default;

  // The program has freed a shared block. It stays in limbo until Heap::end_limbo().
  virtual void entered_limbo(Slot slot) = 0;
  // Their memory goes back to the driver once no other process has them mapped.
  virtual void extents_released(std::span<const ExtentId> extents) = 0;
};

}  // namespace ipcrc
