// The host memory of backups. It comes in *chunks*, each of which is pinned as a whole.
#pragma once

#include <future>
#include <map>
#include <thread>

#include "memory/extent.h"
#include "memory/reservation.h"

namespace ipcrc {

// Python raises it as torch.OutOfMemoryError.
class NoRoom : public std::runtime_error {
 public:
  using runtime_error::runtime_error;
};

// Where chunks come from.
struct ChunkSource {
  Driver& addresses;
  MemorySource& memory;

  // Throws NoRoom unless so many more bytes can be had.
  void require_room(size_t bytes) const;
};

// Destroying a pinned one waits for the GPU, and must not happen during a capture.
class Chunk {
 public:
  using MakeBacking = std::function<std::unique_ptr<Backing>()>;

  // It has addresses, and no memory yet. That comes from `make`, if there is one.
  Chunk(ChunkSource source, size_t size, MakeBacking make = {});

  Range range() const { return range_; }
  bool is_pinned() const { return extent_.has_value(); }
  void pin();
  // Forked children don't have its memory before this.
  void pass_to_children();

  // Lives as long as the program has a tensor on the chunk, through which it may write.
  std::weak_ptr<void> viewers;

 private:
  const ChunkSource source_;
  const MakeBacking make_;
  const std::unique_ptr<Reservation> reservation_;
  Range range_;
  std::optional<Extent> extent_;
};

// Pins chunks on threads of its own, in the order given, while the caller copies into the first.
class ChunkPinning {
 public:
  explicit ChunkPinning(const std::vector<Chunk*>& chunks);
  // Starts no more chunks, and waits for those that are under way.
  ~ChunkPinning();

  // Throws what pinning it threw. Does nothing for a chunk that was not given.
  void await(const Chunk& chunk);

 private:
  void pin_chunks();

  std::vector<std::packaged_task<void()>> tasks_;
  std::map<const Chunk*, std::future<void>> results_;
  // Relaxed: the futures and the joins order everything.
  std::atomic<size_t> next_ = 0;
  std::vector<std::thread> threads_;
};

}  // namespace ipcrc
