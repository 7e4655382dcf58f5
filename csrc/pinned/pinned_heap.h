// Pinned host memory for all GPUs: a Heap on PinnedMemory, and the rules that are its own.
// Thread-safe.
//
// The host writes to a block as soon as it has one, so no stream's order protects it, and every
// block is of kNoStream. A freed block is reused only when every stream that used it has passed,
// and no graph can replay a use of it.
#pragma once

#include "os/timer_thread.h"
#include "pinned/graph_blocks.h"
#include "pinned/idle_watch.h"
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
  PinnedHeap(Driver& gpu, CaptureRecord& captures, Journal& journal, PoolsOf pools_of);

  // For snapshots.
  Heap& heap() { return heap_; }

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

 private:
  static constexpr size_t kAll = SIZE_MAX;

  using Graph = GraphBlocks::Graph;
  using Pauses = std::vector<Captures::Pause>;

  void note_device(Driver& gpu);
  std::optional<Graph> graph_of(Stream stream);
  Address allocate_slowly(const Request& request, bool in_capture);
  Address grow(const Request& request, std::string& obstacle);
  // Returns whether more may follow.
  bool retire_passed();
  // Returns false during a capture. Otherwise none can begin while `pauses` lasts.
  bool wait_for_devices(Pauses& pauses, bool in_background = false);

  size_t idle_bytes();
  // Call this after each change of the idle bytes.
  void note_idle();
  bool has_free_extent();
  // Releases `kAll`, or about `bytes` of what is idle above the limit. Returns how much that was,
  // or nothing during a capture.
  std::optional<size_t> trim(size_t bytes);
  // Returns when to call it again.
  Time trim_excess();

  const PoolsOf pools_of_;
  // Not the runtime's, or copies would use up the stores that a stream has for its peers.
  StreamFences fences_;
  HostDriver addresses_;
  PinnedMemory memory_;
  Heap heap_;
  GraphBlocks graph_blocks_;
  // The GPUs that have used the memory, by index. Release in note_device(), and acquire elsewhere.
  std::array<std::atomic<Driver*>, kMostDevices> devices_{};

  // Held while extents are released, so that nobody fails while memory is on its way back.
  Mutex<LockRank::kReleasing> trimming_mutex_;
  // One thread pins at a time, or two could both find room for the last of the host's memory.
  Mutex<LockRank::kPinning> pinning_mutex_;

  // Relaxed: it orders nothing.
  std::atomic<size_t> idle_limit_ = kNoLimit;
  Mutex<LockRank::kIdleWatch> watch_mutex_;
  IdleWatch watch_{kNoLimit};

  // Last, so that their threads end first. They are two because trimming waits for the devices.
  TimerThread trimmer_;
  TimerThread retirer_;
};

}  // namespace ipcrc
