// The stream-ordered heap of one device. Thread-safe; docs/architecture.md has the lock order.
#pragma once

#include <stdexcept>

#include "heap/hooks.h"
#include "heap/private_pools.h"
#include "heap/stream_pools.h"

namespace ipcrc {

class OutOfMemory : public std::exception {
 public:
  OutOfMemory(std::string text, Driver& driver) : text_(std::move(text)), driver_(&driver) {}

  const char* what() const noexcept override { return text_.c_str(); }
  Driver& driver() const { return *driver_; }

 private:
  std::string text_;
  Driver* driver_;
};

class Heap {
 public:
  Heap(Driver& driver, Marks& marks, Hooks& hooks);

  Driver& driver() const { return supply_.driver(); }
  Supply& supply() { return supply_; }
  Statistics& statistics() { return statistics_; }
  PrivatePools& private_pools() { return private_pools_; }

  // `bytes` is not 0. Throws OutOfMemory once nothing more can be reclaimed.
  Address allocate(size_t bytes, StreamHandle stream);

  // These find the heap from the address, and do nothing with one that no heap has.

  static Heap* of(Address address);
  // Returns false if no live block starts there.
  static bool free(Address address);
  // The block around `address` is not reused until `stream` has passed the point of its free.
  static void record_stream(Address address, Stream stream);
  static std::optional<BlockView> view(Address address);

  // These are for the sharing layer, which knows that the block is in use.

  // From now on, freeing the block puts it in limbo.
  static void set_slot(Address address, Slot slot);
  static void end_limbo(Address address);
  static std::vector<std::shared_ptr<Extent>> extents_under(Range range);

  // Frees the blocks that other streams are done with.
  void finish_waiting();
  // See Waitlist::resume_after_capture().
  void resume_after_capture();
  // Waits for the device, and gives every wholly free extent back to it: those of `only`, if it is
  // a private pool. Does nothing while a capture may be under way, which the wait would break.
  void release_free_extents(PoolId only = kDefaultPool);
  // Opens every extent to the peers that the driver has now.
  void grant_to_peers();

  // The largest block that `stream` could have without the heap growing.
  size_t largest_free(StreamHandle stream);
  void for_each_pool(const std::function<void(const Pool&)>& visit);

 private:
  static constexpr unsigned kBucketBits = 8;

  StreamPools& pools_of(StreamHandle stream);
  StreamPools& add_stream(StreamHandle stream, std::atomic<StreamPools*>& bucket);
  std::vector<StreamPools*> all_streams();
  Address allocate_slowly(StreamPools& pools, PoolId id, size_t bytes);
  void synchronize();
  [[noreturn]] void fail(size_t bytes);

  Marks& marks_;
  Hooks& hooks_;
  Supply supply_;
  Statistics statistics_;
  PrivatePools private_pools_;

  // Streams are only ever added, so finding one takes no lock.
  std::array<std::atomic<StreamPools*>, 1 << kBucketBits> buckets_{};
  std::mutex streams_mutex_;
  std::vector<std::unique_ptr<StreamPools>> streams_;
};

}  // namespace ipcrc
