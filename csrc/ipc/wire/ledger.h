// The records that an owner and its holders share. docs/sharing.md explains the protocol.
//
// No count is shared, so a crash can't leave one wrong: each holder writes only its own table.
// Every access to a slot or a mark is sequentially consistent. A holder marks and then reads the
// slot, the owner closes the slot and then reads the marks, so at least one sees the other.
//
// Both files are sparse. They have their full size from the start, and grow page by page.
#pragma once

#include "heap/block.h"
#include "ipc/wire/message.h"
#include "ipc/wire/shared_queue.h"

namespace ipcrc {

// One word for each shared block: its generation, and whether the owner is closing it.
class Ledger {
 public:
  static Descriptor create_file() { return create_memory_file("ipcrc-ledger", kBytes); }
  explicit Ledger(const Descriptor& file) : memory_(file, kBytes) {}

  // For a holder that has marked the slot. Vetoes a closing; false if the block is retired.
  bool confirm(Slot slot, uint64_t generation) const {
    uint64_t seen = word(slot).load();
    if (seen == closing(generation) && word(slot).compare_exchange_strong(seen, open(generation))) {
      return true;
    }
    return seen == open(generation);
  }

  void begin_closing(Slot slot, uint64_t generation) { word(slot).store(closing(generation)); }
  void reopen(Slot slot, uint64_t generation) { word(slot).store(open(generation)); }
  // Moves on to the next generation; false if a holder has vetoed.
  bool finish_closing(Slot slot, uint64_t generation) {
    uint64_t expected = closing(generation);
    return word(slot).compare_exchange_strong(expected, open(generation + 1));
  }

 private:
  static constexpr size_t kBytes = kMostSlots * sizeof(Word);

  static uint64_t open(uint64_t generation) { return generation << 1; }
  static uint64_t closing(uint64_t generation) { return generation << 1 | 1; }
  Word& word(Slot slot) const {
    step();
    return memory_.as<Word>()[slot];
  }

  const SharedMemory memory_;
};

// An open or a revoke, which takes reads off a credit.
struct Spend {
  static constexpr uint64_t kAll = UINT64_MAX;

  CreditId credit;
  uint64_t reads;
};

// The credit of a message that a holder has sent on.
struct Forward {
  CreditId credit;
  uint64_t generation;
  // In nanoseconds, since the two processes' clocks may differ.
  int64_t ttl;
  Slot slot;
  uint32_t reads;
};

// The marks and queues between one holder and one owner.
class HolderTable {
 public:
  using Releases = SharedQueue<Slot, 1 << 16>;
  using Spends = SharedQueue<Spend, 1 << 21>;
  using Forwards = SharedQueue<Forward, 1 << 21>;

  static Descriptor create_file() { return create_memory_file("ipcrc-table", sizeof(Records)); }
  explicit HolderTable(const Descriptor& file) : memory_(file, sizeof(Records)) {}

  void mark(Slot slot) { marks(slot).fetch_or(bit(slot)); }
  bool marked(Slot slot) const { return (marks(slot).load() & bit(slot)) != 0; }
  // Unmarks the slot, and queues it for the owner to check. If that queue is full, the dirty bit
  // has the owner check all of limbo.
  void release(Slot slot) {
    marks(slot).fetch_and(~bit(slot));
    if (!releases().push(slot)) records().dirty.store(1);
  }
  bool take_dirty() { return records().dirty.load() != 0 && records().dirty.exchange(0) != 0; }

  // From the holder to the owner.
  Releases& releases() const { return records().releases; }
  Spends& spends() const { return records().spends; }
  Forwards& forwards() const { return records().forwards; }
  // From the owner to the holder: what has been spent of that holder's forwards.
  Spends& echoes() const { return records().echoes; }

  // The owner calls this before it sleeps, and keeps polling if it returns false.
  bool arm_doorbell() {
    records().doorbell_armed.store(1);
    return releases().empty() && spends().empty() && forwards().empty() &&
           records().dirty.load() == 0;
  }
  // The holder calls this after it has written, and sends a Doorbell if it returns true.
  bool disarm_doorbell() {
    return records().doorbell_armed.load() != 0 && records().doorbell_armed.exchange(0) != 0;
  }

 private:
  // The queues come first, and each is a whole number of pages.
  struct Records {
    Releases releases;
    Spends spends;
    Forwards forwards;
    Spends echoes;
    alignas(64) Word dirty;
    alignas(64) Word doorbell_armed;
    alignas(64) Word marks[kMostSlots / 64];
  };

  static uint64_t bit(Slot slot) { return uint64_t{1} << (slot % 64); }
  Records& records() const {
    step();
    return *memory_.as<Records>();
  }
  Word& marks(Slot slot) const { return records().marks[slot / 64]; }

  const SharedMemory memory_;
};

}  // namespace ipcrc
