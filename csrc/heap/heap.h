// The stream-ordered heap of one device. Thread-safe; docs/architecture.md has the lock order.
#pragma once

#include "heap/hooks.h"
#include "heap/out_of_memory.h"
#include "heap/private_pools.h"
#include "heap/stream_pools.h"
#include "os/mutex.h"

namespace ipcrc {

class Heap {
 public:
  Heap(Driver& driver, ExtentPolicy policy, StreamFences& fences, Journal& journal, Hooks& hooks);

  Driver& driver() const { return supply_.driver(); }
  Supply& supply() { return supply_; }
  Statistics& statistics() { return statistics_; }
  PrivatePools& private_pools() { return private_pools_; }

  // `bytes` is not 0. Throws OutOfMemory once nothing more can be reclaimed. Returns 0 if the
  // request is routed to a pool whose memory is not ours.
  Address allocate(size_t bytes, StreamHandle stream, Placement placement = Placement::kAnywhere);
  // Throws unless `range` is free memory of this heap. It stays in the pool that it lies in.
  Address allocate_at(Range range, size_t requested);

  // These find the heap from the address, and do nothing with one that no heap has.

  static Heap* of(Address address);
  // Returns the block's size, or 0 if no live or spare block starts there.
  static size_t free(Address address);
  // Between these a live block counts as free, and only its cache can have it or free it. They call
  // no tracer, so any lock may be held.
  static void make_spare(Address address);
  static void reuse_spare(Address address);
  // The block around `address` is not reused until `stream` has passed the point of its free.
  static void record_stream(Address address, Stream stream);
  static std::optional<BlockView> view(Address address);
  // Whether `bytes` lie in one block that is live or in limbo.
  static bool has_block(Range bytes);
  // Whether it is in a pool whose blocks are taken back by force, live or not.
  static bool is_recycled(Address address);

  // These are for the sharing layer, which knows that the block is in use.

  // From now on, freeing the block puts it in limbo.
  static void set_slot(Address address, Slot slot);
  static void end_limbo(Address address);
  // The extents under `range`, which never move again.
  static std::vector<std::shared_ptr<Extent>> export_extents(Range range);

  // Frees the blocks that other streams are done with. Returns whether any more may follow.
  bool finish_waiting();
  // The same, after waiting for the device if there is need. No capture may be under way.
  void wait_for_streams();
  // Returns false during a capture of PyTorch's.
  bool wait_for_device();
  // See Waitlist::resume_after_capture().
  void resume_after_capture();
  // Waits for the device, and gives every wholly free extent back to it: those of `only`, if it is
  // a private pool. Does nothing during a capture of PyTorch's, as the stock allocator does.
  void release_free_extents(PoolId only = kDefaultPool);
  // Gives back the wholly free extents of kNoStream, which takes no wait.
  void release_extents_of_no_stream();

  // The largest block that `stream` could have without the heap growing.
  size_t largest_free(StreamHandle stream);
  void for_each_pool(const std::function<void(const Pool&)>& visit);

 private:
  static constexpr unsigned kBucketBits = 8;

  StreamPools& pools_of(StreamHandle stream);
  StreamPools& add_stream(StreamHandle stream, std::atomic<StreamPools*>& bucket);
  std::vector<StreamPools*> all_streams();
  Address allocate_slowly(StreamPools& pools, const Request& request);
  Address allocate_growing(StreamPools& pools, const Request& request);
  Address borrow(StreamPools& pools, const Request& request, const std::vector<PoolSpec>& lenders);
  bool awaits_streams(PoolId id);
  Captures::Pause pause_captures();
  // Returns those of the extents that a peer may have mapped.
  std::vector<ExtentId> release_unless_capturing(PoolId only, const Stack& stack);
  // Needs a pause.
  void synchronize();
  [[noreturn]] void fail(size_t bytes);

  StreamFences& fences_;
  Journal& journal_;
  Hooks& hooks_;
  Supply supply_;
  Statistics statistics_;
  PrivatePools private_pools_;
  // Held while extents are released, so that nobody fails while memory is on its way back.
  Mutex<LockRank::kReleasing> releasing_mutex_;

  // Streams are only ever added, so finding one takes no lock.
  std::array<std::atomic<StreamPools*>, 1 << kBucketBits> buckets_{};
  Mutex<LockRank::kStreamPools> streams_mutex_;
  std::vector<std::unique_ptr<StreamPools>> streams_;
};

}  // namespace ipcrc
