// How the heap calls outward, apart from its journal. It holds no stream's lock when it does.
#pragma once

#include <span>

#include "heap/block.h"
#include "memory/extent.h"

namespace ipcrc {

class Heap;

class Hooks {
 public:
  enum class Urgency {
    kBeforeGrowing,  // free what takes no waiting
    kBeforeFailing,  // also wait briefly for what is about to be free, and give up caches
  };

  virtual ~Hooks() = default;

  // The calling thread's.
  virtual Stream current_stream(Driver& driver) = 0;

  virtual void reclaim(Heap& heap, Urgency urgency) = 0;
  // The program has freed a shared block. It stays in limbo until Heap::end_limbo().
  virtual void entered_limbo(Slot slot) = 0;
  // Their memory goes back to the driver once no other process has them mapped.
  virtual void extents_released(std::span<const ExtentId> extents) = 0;
  // Sentences for the out-of-memory error on who keeps blocks in limbo. Empty if nobody does.
  virtual std::string describe_limbo(const Driver& driver) = 0;
};

}  // namespace ipcrc
