// The record of one range of a pool's addresses. Records live outside the memory they describe.
#pragma once

#include <memory>

#include "driver/driver.h"
#include "heap/journal.h"
#include "heap/region.h"

namespace ipcrc {

// Every block's address and size are multiples of this, as with the stock allocator.
inline constexpr size_t kBlockAlignment = 512;

// NCCL registers only a block that starts at a multiple of this, and lies in one extent.
inline constexpr size_t kRegistrableAlignment = 4096;
enum class Placement {
  kAnywhere,
  kRegistrable,
  // In the pool of the graph that the stream is being captured into, whatever the routes say.
  kInGraph,
};

// The sharing layer's name for a shared block. The heap only stores it.
using Slot = uint32_t;
inline constexpr Slot kNoSlot = UINT32_MAX;

class Pool;

struct Block {
  enum class State : uint8_t {
    kHole,     // no extent is mapped here
    kFree,     // in the free lists
    kDormant,  // free, and not to be handed out until it wakes
    kLive,     // the program has it
    kDropped,  // the program has freed it; it is in limbo, is withheld, or waits for other streams
    kSpare,    // a cache keeps it for later: it counts as free, and nobody else can have it
    kInTransit,  // an extent is being mapped here, or has left the pool and is still mapped here
    kElsewhere,  // another stream's pool has these addresses
  };

  // What most blocks don't have.
  struct Extras {
    // Streams other than the pool's that have used it.
    StreamSet other_streams;
    Stack stack;
    Stack freed_at;
  };

  // Whether a block has a successor can't be predicted, so these two avoid a branch on it.
  void push_onto(Block*& head) {
    next = head;
    (next != nullptr ? next : this)->link = &next;
    link = &head;
    head = this;
  }
  void unlink() {
    *link = next;
    (next != nullptr ? next : this)->link = link;
  }

  Range range() const { return {address, size}; }
  bool allocated() const { return state == State::kLive || slot != kNoSlot; }
  bool active() const { return state == State::kLive || state == State::kDropped; }
  bool in_use() const { return active() || state == State::kSpare; }
  // For a dropped block: whether nothing needs it any more.
  bool is_done() const { return slot == kNoSlot && !awaits_streams && !withheld; }
  bool usable() const { return in_use() || state == State::kFree || state == State::kDormant; }

  Address address = 0;
  size_t size = 0;
  size_t requested = 0;
  Pool* pool = nullptr;

  // Neighbours by address. A pool's blocks tile an arena exactly.
  Block* before = nullptr;
  Block* after = nullptr;

  // The one list that the block is in: a free list, an index bucket or the unused records.
  Block* next = nullptr;
  // The list's head, or the `next` of the block before it.
  Block** link = nullptr;

  std::unique_ptr<Extras> extras;
  Slot slot = kNoSlot;
  // Captures::changes() when it was handed out.
  uint32_t capture_changes = 0;
  State state = State::kHole;
  // A block is asleep as a whole, if any extent under it is.
  Sleep sleep = Sleep::kAwake;
  bool awaits_streams = false;
  // For a dropped block: whether a graph may use it. That capture may end before it is recycled.
  bool captured = false;
  // See Heap::set_withheld().
  bool withheld = false;
};

}  // namespace ipcrc
