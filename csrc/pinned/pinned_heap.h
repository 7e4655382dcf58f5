// Pinned host memory for all GPUs, placed by the pools that place device memory. Thread-safe.
//
// The host writes to a block as soon as it has one, so no stream's order protects it. A freed block
// is reused only when every stream that used it has passed, and no graph can replay a use of it.
#pragma once

#include <set>

#include "driver/waitlist.h"
#include "heap/pool.h"
#include "heap/private_pools.h"
#include "os/timer_thread.h"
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
  // Gives the pools of a device on which a stream is capturing.
  using PoolsOf = std::function<PrivatePools&(Driver&)>;
  static constexpr size_t kNoLimit = SIZE_MAX;

  // Its threads start at first need.
  PinnedHeap(Driver& gpu, size_t idle_limit, PoolsOf pools_of);

  // `bytes` is not 0. `current` is the caller's stream, and matters only during a capture.
  Address allocate(size_t bytes, std::optional<Stream> current = std::nullopt);
  // Does nothing unless a live block starts at `address`.
  void free(Address address);
  // Returns false unless `address` lies in a live block.
  bool record_stream(Address address, Stream stream);

  // A block that is allocated or used on a capturing stream is kept until the graph's pool has
  // gone. This catches up with the captures that have ended and the pools that have gone.
  void follow_graphs();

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

  using Pauses = std::vector<Captures::Pause>;

  // One capture, and the pool of its graph.
  struct Graph {
    // Whether the graph, or any other of its pool, may still be replayed.
    bool may_replay() const;
    // Whether a last replay may still be running.
    bool is_alive() const { return pools->captures().is_alive(capture); }
    auto operator<=>(const Graph&) const = default;

    PrivatePools* pools;
    PoolId id;
    Streams::CaptureId capture;
  };

  // Why a block is kept for graphs.
  struct Captured {
    std::set<Graph> graphs;
    // Whether one of them has recorded a copy of it. If not, it is only a temporary of the pool
    // that it was allocated in, which later captures into that pool may have.
    bool used = false;
    // Whether none of them can be replayed again.
    bool ended = false;
  };

  std::optional<Graph> graph_of(Stream stream);
  Address take(size_t size, std::optional<Graph> graph, Fit fit);
  Address allocate_slowly(size_t size, std::optional<Graph> graph);
  Address grow(size_t size, std::optional<Graph> graph, std::string& obstacle);
  // Returns whether more may follow.
  bool retire_passed();
  // Returns false during a capture. Otherwise none can begin while `pauses` lasts.
  bool wait_for_devices(Pauses& pauses, bool in_background = false);
  // Releases `kAll`, or about `bytes` of what is idle above the limit. Returns how much that was,
  // or nothing during a capture.
  std::optional<size_t> trim(size_t bytes);
  // Returns when to call it again.
  Time trim_excess();

  // These need `mutex_`.
  Pool& pool_for(size_t size) { return pools_[static_cast<size_t>(size_class_of(size))]; }
  Pool* pool_around(Address address);
  Address reuse_temporary(size_t size, Graph graph);
  Address hand_out(Block& block, std::optional<Graph> graph);
  void retire(Block& block);
  void note_idle();
  std::optional<Pool::FreeExtent> largest_free_extent();

  PinnedDriver driver_;
  const PoolsOf pools_of_;
  StreamFences fences_;

  // Held while extents are released, so that nobody fails while memory is on its way back.
  std::mutex trimming_mutex_;
  // Held while the holes of a pool change, or an extent is being made for one.
  std::mutex growing_mutex_;

  std::mutex waiting_mutex_;
  Waitlist<Block*> waiting_;

  std::mutex mutex_;
  std::array<Pool, 2> pools_;
  // An entry outlasts its graphs, until the block is freed.
  std::map<Block*, Captured> captured_;
  // Those of them that are dropped and were never used, by pool and size.
  std::set<std::tuple<PrivatePools*, PoolId, size_t, Block*>> temporaries_;
  // Idle blocks whose graphs have gone. A last replay may still be running, on any stream.
  std::map<Block*, std::set<Graph>> orphans_;
  std::set<Driver*> devices_;
  IdleWatch watch_;
  PinnedStats stats_;

  // Last, so that their threads end first. They are two because trimming waits for the devices.
  TimerThread trimmer_;
  TimerThread retirer_;
};

}  // namespace ipcrc
