// Pinned host memory for all GPUs, placed by the pools that place device memory. Thread-safe.
//
// The host writes to a block as soon as it has one, so no stream's order protects it. A freed block
// is reused only when every stream that used it has passed, and no graph can replay a use of it.
#pragma once

#include <set>

#include "driver/alarm.h"
#include "driver/waitlist.h"
#include "heap/pool.h"
#include "heap/private_pools.h"
#include "pinned/idle_watch.h"
#include "pinned/pinned_driver.h"
#include "pinned/pinned_stats.h"

namespace ipcrc {

class OutOfPinnedMemory : public std::runtime_error {
 public:
  using runtime_error::runtime_error;
};

class PinnedHeap {
 public:
  // Its threads start at first need.
  PinnedHeap(Driver& gpu, size_t idle_limit);

  // `bytes` is not 0. `stream` is the caller's, and may be kNoStream unless routing().
  Address allocate(size_t bytes, StreamHandle stream = kNoStream);
  // Does nothing unless a live block starts at `address`.
  void free(Address address);
  // Returns false unless `address` lies in a live block.
  bool record_stream(Address address, Stream stream);

  // A block that is allocated or used on a capturing stream lasts until the graph's pool has gone.
  bool routing() const { return graphs_.routing(); }
  void begin_capture(PoolId graph, PrivatePools::Filter filter, Stream current);
  // Returns false if none had begun.
  bool end_capture(PoolId graph, Stream current);
  void release_graph(PoolId graph);

  // Gives back every wholly idle extent, which waits for running kernels. During a capture it does
  // nothing.
  void empty_cache();
  void set_idle_limit(size_t bytes);

  PinnedStats stats();
  void reset_peaks();
  void reset_accumulated();
  // For the end of the process, when no thread of ours may call a driver.
  void stop_threads();

  // Throws std::logic_error if the records contradict each other.
  void validate();

 private:
  // A sparing fit leaves a free block alone if it is far too large.
  enum class Fit { kSparing, kAny };
  static constexpr size_t kAll = SIZE_MAX;

  Address take(size_t size, PoolId graph, Fit fit);
  Address allocate_slowly(size_t size, PoolId graph);
  Address grow(size_t size, PoolId graph, std::string& obstacle);
  // See PrivatePools::keep_from_capturing().
  std::unique_lock<std::mutex> keep_from_capturing();
  void end_failed_captures();
  void follow_graphs();
  // Returns whether more may follow.
  bool retire_passed();
  void wait_for_devices();
  // Releases `kAll`, or about `bytes` of what is idle above the limit. Returns how much that was,
  // or nothing during a capture.
  std::optional<size_t> trim(size_t bytes);
  // Returns when to call it again.
  Time trim_excess();

  // These need `mutex_`.
  Pool& pool_for(size_t size) { return pools_[static_cast<size_t>(size_class_of(size))]; }
  Pool* pool_around(Address address);
  Address hand_out(Block& block, PoolId graph);
  void retire(Block& block);
  void note_idle();
  std::optional<Pool::FreeExtent> largest_free_extent();

  PinnedDriver driver_;
  PrivatePools graphs_;
  Marks marks_;

  // Held while the holes of a pool change, or an extent is being made for one.
  std::mutex growing_mutex_;

  std::mutex waiting_mutex_;
  Waitlist<Block*> waiting_;

  std::mutex mutex_;
  std::array<Pool, 2> pools_;
  // The graphs that may replay a use of a block. An entry outlasts them, until the block is freed.
  std::map<Block*, std::set<PoolId>> replayed_;
  // Idle blocks whose graphs have gone. A last replay may still be running, on any stream.
  std::vector<Block*> orphans_;
  std::set<Driver*> devices_;
  // At a conditional node a capture ends its route and begins another, and goes on meanwhile.
  bool between_routes_ = false;
  IdleWatch watch_;
  PinnedStats stats_;

  // Last, so that their threads end first. They are two because trimming waits for the devices.
  Alarm trimmer_;
  Alarm retirer_;
};

}  // namespace ipcrc
