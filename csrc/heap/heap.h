// A stream-ordered heap on one kind of memory. Thread-safe.
//
// It places, grows and releases when it is told to. What to try, and in which order, when memory is
// short is the runtime's to decide: see runtime/allocate.h.
#pragma once

#include "heap/private_pools.h"
#include "heap/sharing_hooks.h"
#include "heap/stream_pools.h"
#include "os/mutex.h"

namespace ipcrc {

class Heap {
 public:
  // `sharing` may be null if `source` is not shareable. Without `progress`, memory passes between
  // streams only by going back to the driver.
  Heap(Driver& driver, MemorySource& source, ExtentPolicy policy, StreamFences& fences,
       Journal& journal, SharingHooks* sharing, StreamProgress* progress = nullptr);

  Driver& driver() const { return supply_.driver(); }
  Captures& captures() const { return captures_; }
  Supply& supply() { return supply_; }
  Statistics& statistics() { return statistics_; }
  PrivatePools& private_pools() { return private_pools_; }

  // These four return 0 if they fail. No request is for 0 bytes.

  // The fast path: a free block of the pool that the stream is routed to, in constant time.
  Address allocate_cached(size_t bytes, StreamHandle stream, const Region& region = kDefaultRegion);
  // Any free block that fits. It `polls` first for those that other streams are done with.
  Address search(const Request& request, bool polls = true);
  // The same, or else a block on other streams' idle extents. Even if it fails, it may have brought
  // some for grow() to move.
  Address transfer(const Request& request);
  // As search(), or else a block on extents that it moves or makes.
  Address grow(const Request& request);

  // Routes a request, for search() and grow(). Its pool may be one whose memory is not ours.
  Request request_for(size_t bytes, StreamHandle stream, Placement placement = Placement::kAnywhere,
                      const Region& region = kDefaultRegion);
  // Throws unless `range` is free memory of this heap. It stays in the pool that it lies in.
  Address allocate_at(Range range, size_t requested);

  // These find the heap from the address. Unless they are for a cache or the pinned heap, which
  // knows its blocks, they do nothing with an address that no heap has.

  static Heap* of(Address address);
  // The result's size is 0 if no live or spare block starts there.
  static Freed free(Address address);
  // Between these a live block counts as free, and only its cache can have it or free it. They call
  // no tracer, so any lock may be held.
  static void make_spare(Address address);
  static void reuse_spare(Address address);
  // While a block is withheld, freeing it does not let anybody else have it.
  static void set_withheld(Address address, bool withheld);
  // Makes a withheld block live again. False unless it is freed, and other streams are done with
  // it.
  static bool reuse_withheld(Address address);
  // The block around `address` is not reused until `stream` has passed the point of its free.
  // Returns false if there is no such block, and `stream` is not the pool's own.
  static bool record_stream(Address address, Stream stream);
  static std::optional<BlockView> view(Address address);
  // Whether `bytes` lie in one block that is live or in limbo, and that peers could map.
  static bool has_block(Range bytes);
  // Whether it is in a pool whose blocks are taken back by force, live or not.
  static bool is_recycled(Address address);

  // These are for the sharing layer, which knows that the block is in use.

  // While a block has a slot, freeing it puts it in limbo. Returns false, and changes nothing,
  // unless the block is live and awake.
  static bool set_slot(Address address, Slot slot);
  static void end_limbo(Address address);
  // The extents under `range`, which never move again.
  static std::vector<std::shared_ptr<Extent>> export_extents(Range range);

  // The extents under `range`, which lies in a block, don't sleep while the result lives.
  static std::shared_ptr<void> keep_awake(Range range);

  // The calling thread is about to wait for the device, so it has launched all that uses the blocks
  // that it has freed: see RecentFrees.
  void stamp_before_wait();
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
  // With a `region`, only those of it that need not sleep and wake with it. Returns the bytes of
  // memory that this let go of.
  size_t release_free_extents(PoolId only = kDefaultPool, const Region* region = nullptr);
  // Gives back the largest wholly free extent of kNoStream, without waiting for any stream. Returns
  // its size, or 0 if there is none.
  size_t release_extent_of_no_stream();

  // The largest block that `stream` could have without the heap growing.
  size_t largest_free(StreamHandle stream, const Region& region = kDefaultRegion);
  void for_each_pool(const std::function<void(const Pool&)>& visit);

  // These are for sleep. No extent leaves the heap while the lock is held.
  std::unique_lock<Mutex<LockRank::kReleasing>> lock_extents() {
    return std::unique_lock(releasing_mutex_);
  }
  Captures::Pause pause_captures();
  Journal& journal() const { return journal_; }
  // Those of one region, or of all.
  std::vector<StreamPools*> all_streams(const Region* region = nullptr);

 private:
  static constexpr unsigned kBucketBits = 8;

  StreamPools& pools_of(StreamHandle stream, const Region& region);
  StreamPools& add_stream(StreamHandle stream, const Region& region,
                          std::atomic<StreamPools*>& bucket);
  Address allocate_slowly(const Request& request, StreamPools::Effort effort);
  void poll_early(StreamPools& pools);
  void transfer_from_cache(const Request& request, std::span<StreamPools* const> streams);
  void transfer_from_graphs(const Request& request, std::span<StreamPools* const> streams);
  bool awaits_streams(PoolId id);
  // Appends those of the extents that a peer may have mapped.
  size_t release_unless_capturing(PoolId only, const Region* region, const Stack& stack,
                                  std::vector<ExtentId>& exported);
  void discard_free_blocks();
  // Needs a pause.
  void synchronize();

  Captures& captures_;
  StreamFences& fences_;
  Journal& journal_;
  SharingHooks* const sharing_;
  StreamProgress* const progress_;
  Supply supply_;
  Statistics statistics_;
  PrivatePools private_pools_;
  // Held while extents are released, so that nobody fails while memory is on its way back.
  Mutex<LockRank::kReleasing> releasing_mutex_;
  // Under that lock: see ExtentPolicy::time_per_transfer.
  Time next_transfer_;
  EarlyPolls early_polls_{supply_.policy()};

  // Streams are only ever added, so finding one takes no lock.
  std::array<std::atomic<StreamPools*>, 1 << kBucketBits> buckets_{};
  Mutex<LockRank::kStreamPools> streams_mutex_;
  std::vector<std::unique_ptr<StreamPools>> streams_;
};

}  // namespace ipcrc
