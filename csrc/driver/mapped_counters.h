// An array of 64-bit counters that streams, host threads and other processes all can see.
#pragma once

#include <atomic>
#include <utility>
#include <vector>

#include "driver/driver.h"
#include "os/mutex.h"
#include "os/shared_memory.h"

namespace ipcrc {

using Word = std::atomic<uint64_t>;
static_assert(Word::is_always_lock_free && sizeof(Word) == 8);

inline void raise_to(Word& word, uint64_t least) {
  uint64_t seen = word.load();
  while (seen < least && !word.compare_exchange_weak(seen, least)) {
  }
}

// Once a GPU has attached them they must live as long as the process: unpinning host memory waits
// for every running kernel.
class MappedCounters {
 public:
  static constexpr uint32_t kCount = 4096;
  static constexpr size_t kBytes = kCount * sizeof(Word);

  explicit MappedCounters(const char* name)
      : file_(create_memory_file(name, kBytes)), memory_(file_, kBytes) {}

  Word& operator[](uint32_t index) const { return memory_.as<Word>()[index]; }
  const Descriptor& file() const { return file_; }

  // The address of a counter as `streams` knows it.
  Address address_for(Streams& streams, uint32_t index) {
    std::lock_guard lock(mutex_);
    for (const auto& [attached, start] : attachments_) {
      if (attached == &streams) return start + index * sizeof(Word);
    }
    attachments_.emplace_back(&streams, streams.attach(memory_.as<void>(), kBytes));
    return attachments_.back().second + index * sizeof(Word);
  }

 private:
  const Descriptor file_;
  const SharedMemory memory_;
  LeafMutex mutex_;
  std::vector<std::pair<Streams*, Address>> attachments_;
};

}  // namespace ipcrc
