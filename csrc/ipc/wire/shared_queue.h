// A queue from one process to another that a kill at any moment leaves whole: an entry counts only
// once `written` has passed it. It lives in zeroed shared memory, and is never constructed.
#pragma once

#include <sys/mman.h>

#include <algorithm>

#include "driver/mapped_counters.h"
#include "os/step.h"

namespace ipcrc {

template <class Entry, size_t kCapacity>
class SharedQueue {
 public:
  // One thread at a time may push, and one may take. Returns false if the queue is full.
  [[nodiscard]] bool push(const Entry& entry) {
    const uint64_t at = written_.load(std::memory_order_relaxed);
    // Acquire: pairs with the release in take_all(), after which the entry may be overwritten.
    // One chunk stays unused, since the reader frees whole chunks.
    if (at - taken_.load(std::memory_order_acquire) >= kCapacity - kChunk) return false;
    entries_[at % kCapacity] = entry;
    step();
    // Publishes the entry to take_all(), and takes part in the ledger's total order.
    written_.store(at + 1, std::memory_order_seq_cst);
    return true;
  }

  bool empty() const {
    return written_.load(std::memory_order_seq_cst) == taken_.load(std::memory_order_relaxed);
  }

  // How many entries were ever pushed, and taken. For the side that pushes.
  uint64_t pushed() const { return written_.load(std::memory_order_relaxed); }
  uint64_t taken() const { return taken_.load(std::memory_order_relaxed); }

  // Hands a copy of each entry to `take`. The other side's counter can't lead out of the array.
  template <class Take>
  void take_all(Take take) {
    const uint64_t first = taken_.load(std::memory_order_relaxed);
    const uint64_t count =
        std::min<uint64_t>(written_.load(std::memory_order_seq_cst) - first, kCapacity);
    if (count == 0) return;
    for (uint64_t at = first; at != first + count; ++at) {
      take(Entry(entries_[at % kCapacity]));
      if ((at + 1) % kChunk == 0) give_back_chunk_ending_at(at + 1);
    }
    taken_.store(first + count, std::memory_order_release);
  }

 private:
  static constexpr size_t kChunkBytes = 64 * 1024;
  static constexpr size_t kChunk = kChunkBytes / sizeof(Entry);
  static_assert(kChunkBytes % sizeof(Entry) == 0 && kCapacity % kChunk == 0);

  // The queue is long so that a stopped reader holds nobody up. Freeing the pages that were read
  // keeps only the unread part in memory.
  void give_back_chunk_ending_at(uint64_t end) {
    ::madvise(&entries_[(end - kChunk) % kCapacity], kChunkBytes, MADV_REMOVE);
  }

  alignas(64) Word written_;
  alignas(64) Word taken_;
  char padding_[kChunkBytes - 64 - sizeof(Word)];
  Entry entries_[kCapacity];
};

}  // namespace ipcrc
