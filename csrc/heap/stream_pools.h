// All the pools of one stream and region, under one lock, and the life of their blocks.
//
// A freed block goes straight back to its pool, because whatever uses it next is queued on the same
// stream. It waits only if other streams have used it, or if it is shared.
#pragma once

#include <functional>

#include "driver/waitlist.h"
#include "heap/captured_frees.h"
#include "heap/early_polls.h"
#include "heap/growth.h"
#include "heap/recent_frees.h"

namespace ipcrc {

class Heap;

// A copy of what there is to know about a live or dropped block.
struct BlockView {
  Range range;
  size_t requested;
  Range arena;
  Layout layout;
  Slot slot;
  PoolId pool;
  StreamHandle stream;
  Stack stack;
  const Region* region;
  Sleep sleep;
  bool classic;
};

struct Request {
  size_t bytes;
  StreamHandle stream;
  PoolSpec pool;
  Stack stack;
  Placement placement = Placement::kAnywhere;
  // A larger free block than this is not split for it. Only a search looks at this.
  size_t largest_split = SIZE_MAX;
  const Region* region = &kDefaultRegion;
};

// What became of a block that was freed. It fits in two registers.
struct Freed {
  // 0 for no block.
  size_t size = 0;
  Slot slot = kNoSlot;
  bool withheld = false;
  // Whether it, or an earlier block of its stream, waits for another stream.
  bool awaits_streams = false;
};

class alignas(64) StreamPools {
 public:
  enum class Effort {
    kSearchOnly,  // among the blocks that are free now, with no driver call
    kSearch,      // after freeing those that other streams are done with
    kGrow,
    kMoveOrGrow,
  };

  StreamPools(Heap& heap, HeapParts parts, Stream stream, const Region& region);

  Heap& heap() const { return heap_; }
  Stream stream() const { return stream_; }
  const Region& region() const { return region_; }

  // These return 0 if they fail. The first places anywhere, in constant time.
  Address allocate(const Request& request);
  Address allocate_slowly(const Request& request, Effort effort);
  // Which pool should grow for it.
  SizeClass size_class_for(const Request& request);
  // `range` lies in `pool`.
  Address allocate_at(Pool& pool, Range range, const Request& request);

  // A block that has a slot enters limbo.
  Freed free(Pool& pool, Address address, const Stack& stack);
  void end_limbo(Pool& pool, Address address);
  void make_spare(Pool& pool, Address address);
  void reuse_spare(Pool& pool, Address address);
  void set_withheld(Pool& pool, Address address, bool withheld);
  bool reuse_withheld(Pool& pool, Address address);

  // These accept any address inside a block.
  bool record_stream(Pool& pool, Address address, Stream stream);
  std::optional<BlockView> view(Pool& pool, Address address);
  bool has_block(Pool& pool, Range bytes);
  bool set_slot(Pool& pool, Address address, Slot slot);
  // They never move again.
  std::vector<std::shared_ptr<Extent>> export_extents(Pool& pool, Range range);

  // Frees the blocks that other streams are done with. Returns whether that may go further once the
  // device is idle.
  bool finish_waiting();
  void resume_after_capture();

  // `for_sleep` leaves the extents that a foreign graph may use without our knowing.
  void start_departures(const std::function<bool(PoolId)>& wanted, bool for_sleep,
                        const Stack& stack, std::vector<Pool::Departure>& departures);
  // Nothing if no extent is wholly free.
  std::optional<Pool::Departure> start_largest_departure();
  void finish_departure(Pool::Departure departure);
  void cancel_departure(Pool::Departure departure);
  // Gives up the addresses of empty private pools.
  void erase_empty_pools(const std::function<bool(PoolId)>& wanted);

  // See RecentFrees::stamp_finished(). Neither waits for a stream that is growing.
  void stamp_frees(Epoch last = kLastEpoch);
  void stamp_before_wait();
  // See EarlyPolls::count().
  std::optional<Epoch> count_for(EarlyPolls& polls);
  // What passes from one stream's pool to another's: an extent, or else a hole.
  struct Parcel {
    Range range;
    std::shared_ptr<Extent> extent;
  };
  // Calls `visit` under the lock, if there is such a pool. It does not wait for a stream that is
  // growing.
  void try_pool(PoolId id, SizeClass size_class, const std::function<void(Pool&)>& visit);
  // For `visit` to call. Work that was queued after that epoch does not touch the free `range`.
  Epoch last_use(const Pool& pool, Range range) const;
  Parcel give_up(const Pool::FreeExtent& free, const Stack& stack);
  void take_over(const PoolSpec& spec, SizeClass size_class, std::span<const Parcel> parcels,
                 const Stack& stack);

  // Calls `change` with each pool, under the lock.
  void change_pools(const std::function<void(Pool&)>& change);
  // For `change` to call, since it keeps the counts and the journal.
  void set_asleep(Pool& pool, Extent& extent, bool asleep);
  // Calls `visit` with each pool, under the lock.
  void for_each_pool(const std::function<void(const Pool&)>& visit);

  // The next in the heap's look-up table. Set before this is published.
  StreamPools* next = nullptr;

 private:
  Pool& pool_for(const PoolSpec& spec, SizeClass size_class);
  Pool& make_pool(const PoolSpec& spec, SizeClass size_class);
  bool is_medium(const PoolSpec& spec, size_t size) const {
    return size > kMiB && size <= largest_medium_ && spec.id == kDefaultPool;
  }
  bool medium_may_grow(size_t size) const;
  SizeClass size_class_locked(const Request& request, size_t size);
  Address hand_out(Block* block, const Request& request);
  void note_foreign_capture(const Block& block);
  void drop_slowly(Block& block, std::unique_lock<StreamMutex>& lock);
  void finish_waiting_locked();
  void end_wait(Block& block);
  void count_unallocated(const Block& block);
  void count_inactive(Block& block);
  void recycle(Block& block, bool just_listed = false);
  bool may_be_captured(const Block& block) const;
  bool list_free(Block& block);
  void note_last_use(Block& block);
  void record(TraceEvent::Action action, const Block& block);
  void check(const Pool& pool, size_t weight);

  Heap& heap_;
  const HeapParts parts_;
  const Stream stream_;
  const Region& region_;

  StreamMutex mutex_;
  std::map<std::pair<PoolId, SizeClass>, Pool> pools_;
  const std::array<Pool*, 3> default_pools_;
  // 0 if it has no medium blocks.
  const size_t largest_medium_;
  Waitlist<Block*> waiting_;
  CapturedFrees captured_frees_;
  RecentFrees recent_frees_;
  EarlyPolls::Plan early_poll_;
  Tally tally_;
  Growth growth_;
  // For check(): how much has changed since a pool was last validated.
  size_t unchecked_ = 0;
};

}  // namespace ipcrc
