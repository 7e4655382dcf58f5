// All the pools of one stream, under one lock, and the life of their blocks.
//
// A freed block goes straight back to its pool, because whatever uses it next is queued on the same
// stream. It waits only if other streams have used it, or if it is shared.
#pragma once

#include <functional>

#include "driver/waitlist.h"
#include "heap/pool.h"
#include "heap/statistics.h"
#include "heap/supply.h"

namespace ipcrc {

class Heap;

// A copy of what there is to know about a live or dropped block.
struct BlockView {
  Range range;
  size_t requested;
  Range arena;
  Layout layout;
  Slot slot;
};

class alignas(64) StreamPools {
 public:
  StreamPools(Heap& heap, Stream stream, Marks& marks, Statistics& statistics);

  Heap& heap() const { return heap_; }
  Stream stream() const { return stream_; }

  // These return 0 if they fail. The first makes no driver call.
  Address allocate(PoolId id, size_t requested);
  Address allocate_growing(PoolId id, size_t requested, Supply& supply);

  // Returns the block's slot if it has entered limbo, and nothing if `address` is not a live block.
  std::optional<Slot> free(Pool& pool, Address address);
  void end_limbo(Pool& pool, Address address);

  // These accept any address inside a block.
  void record_stream(Pool& pool, Address address, Stream stream);
  std::optional<BlockView> view(Pool& pool, Address address);
  void set_slot(Pool& pool, Address address, Slot slot);
  std::vector<std::shared_ptr<Extent>> extents_under(Pool& pool, Range range);

  // Frees the blocks that other streams are done with.
  void finish_waiting();
  void resume_after_capture();

  void start_departures(const std::function<bool(PoolId)>& wanted,
                        std::vector<Pool::Departure>& departures);
  void finish_departure(Pool::Departure departure);
  void cancel_departure(Pool::Departure departure);
  // Gives up the addresses of empty private pools.
  void erase_empty_pools(const std::function<bool(PoolId)>& wanted);

  // Calls `visit` with each pool, under the lock.
  void for_each_pool(const std::function<void(const Pool&)>& visit);

  // The next in the heap's look-up table. Set before this is published.
  StreamPools* next = nullptr;

 private:
  Pool& pool_for(PoolId id, SizeClass size_class);
  Address hand_out(Block* block, size_t requested);
  bool grow(Pool& pool, size_t size, Supply& supply);
  void drop_slowly(Block& block, std::unique_lock<std::mutex>& lock);
  void finish_waiting_locked();
  void count_unallocated(const Block& block);
  void recycle(Block& block);

  Heap& heap_;
  const Stream stream_;
  Marks& marks_;
  Statistics& statistics_;

  std::mutex mutex_;
  Tally tally_;
  Waitlist<Block*> waiting_;
  std::map<std::pair<PoolId, SizeClass>, Pool> pools_;
  std::array<Pool*, 2> default_pools_;
};

}  // namespace ipcrc
