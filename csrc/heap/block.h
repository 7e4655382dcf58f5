// The record of one range of a pool's addresses. Records live outside the memory they describe.
#pragma once

#include <memory>

#include "driver/driver.h"

namespace ipcrc {

// Every block's address and size are multiples of this, as with the stock allocator.
inline constexpr size_t kBlockAlignment = 512;

// The sharing layer's name for a shared block. The heap only stores it.
using Slot = uint32_t;
inline constexpr Slot kNoSlot = UINT32_MAX;

class Pool;

struct Block {
  enum class State : uint8_t {
    kHole,     // no extent is mapped here
    kFree,     // in the free lists
    kLive,     // the program has it
    kDropped,  // the program has freed it; it is in limbo, or other streams may still use it
    kLeaving,  // its extent is on its way back to the driver
  };

  Range range() const { return {address, size}; }

  Address address = 0;
  size_t size = 0;
  size_t requested = 0;
  Pool* pool = nullptr;

  // Neighbours by address. Blocks tile an arena exactly.
  Block* before = nullptr;
  Block* after = nullptr;

  // Links of the one list that the block is in: a free list, an index bucket or the spare records.
  Block* previous = nullptr;
  Block* next = nullptr;

  // Streams other than the pool's that have used it. Null for most blocks.
  std::unique_ptr<StreamSet> other_streams;
  Slot slot = kNoSlot;
  State state = State::kHole;
  bool awaits_streams = false;
};

}  // namespace ipcrc
