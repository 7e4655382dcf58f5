// One process's heaps, and its end of sharing. This is all that the torch layer talks to.
// Thread-safe. It starts no thread and opens no socket until something is shared.
#pragma once

#include <span>

#include "heap/heap.h"
#include "ipc/wire/credits.h"
#include "ipc/wire/message.h"
#include "os/mutex.h"

namespace ipcrc {

class Hold;
class Import;
struct Endpoint;
struct PeerRecords;
struct SharedBlock;
class Node;

struct Settings {
  static constexpr Duration kUsualStreamTimeout = std::chrono::seconds(300);

  std::vector<uid_t> allowed_uids;
  // For messages that are sent without a limit of their own.
  Duration message_ttl = Terms::kForever;
  // Without one, a stream waits for a sender's for as long as that process runs.
  std::optional<Duration> stream_timeout = {};
  Duration stream_patience() const { return stream_timeout.value_or(kUsualStreamTimeout); }
  // For the heaps of GPUs.
  ExtentPolicy policy = {};
  // Where peers in other network namespaces find our socket, and we theirs. Empty for nowhere.
  std::string folder = {};
};

// What a node needs to know of the program around it.
class Platform {
 public:
  virtual ~Platform() = default;

  // Null if this process can't see the device.
  virtual Driver* find_driver(const Uuid& device) = 0;
  virtual Driver& driver_at(int index) = 0;
  // The calling thread's.
  virtual Stream current_stream(Driver& driver) = 0;
  // Frees whatever the program caches, before a heap grows. It is `urgent` if it failed to.
  virtual void free_caches(Heap& heap, bool urgent) = 0;
};

// Keeps a received block open. Destroying it is a drop, which never throws or waits for a device.
class HoldRef {
 public:
  HoldRef(Node& node, Hold& hold, Driver& driver, Range bytes)
      : node_(node), hold_(&hold), driver_(driver), bytes_(bytes) {}
  HoldRef(const HoldRef&) = delete;
  HoldRef& operator=(const HoldRef&) = delete;
  ~HoldRef();

  const Node& node() const { return node_; }
  // The device that it was opened for.
  Driver& driver() const { return driver_; }
  Range bytes() const { return bytes_; }

  // One pointer that all leases of a block have in common. `release` is called for it when it is
  // replaced, or when the block is released. The caller keeps two threads from using it at once.
  void* note() const;
  void set_note(void* note, void (*release)(void*)) const;
  // Says that the caller may cache its storage, and call Node::open_again() for later messages.
  void note_cached() const;
  // Ends a lease that no kernel has used, without marking any stream.
  static void undo(std::unique_ptr<HoldRef> lease);
  // Mappings of the block's extents that last as long as the result, whatever becomes of the block.
  // Empty for this process's own. `message` is the one that was opened.
  std::vector<std::shared_ptr<Import>> map_apart(const Message& message, Duration timeout) const;

 private:
  Node& node_;
  Hold* hold_;
  Driver& driver_;
  const Range bytes_;
};

class Node final : private Hooks {
 public:
  // Bytes to send, and the device whose current stream has written them.
  struct Outgoing {
    Range bytes;
    Driver* driver;
  };

  struct Usage {
    size_t limbo_bytes = 0;
    size_t imported_bytes = 0;
    uint64_t waits_given_up = 0;
  };

  Node(Platform& platform, Settings settings);
  ~Node() override;

  Platform& platform() const { return platform_; }
  const Settings& settings() const { return settings_; }
  StreamFences& fences() { return fences_; }
  Journal& journal() { return journal_; }
  Heap& heap(Driver& driver);
  // Null if nothing was ever allocated there.
  // Acquire: pairs with the release in heap().
  Heap* find_heap(int index) const {
    return heap_by_index_.at(index - Driver::kHostIndex).load(std::memory_order_acquire);
  }

  // Whether `bytes` lie in one block of a heap, or one that is open here. Not so in a pool of
  // cudagraph trees, whose tensors must be copied first.
  bool can_send(Range bytes);
  // Sends all or nothing, and does not wait for any device.
  std::vector<Message> send(std::span<const Outgoing> outgoing, uint32_t reads,
                            std::optional<Duration> ttl);
  // The same for one range, with no mark, so that it works during a capture.
  Message send_unordered(Outgoing outgoing, uint32_t reads);
  // Throws if this process can't see the block's device.
  Driver& home_of(const BlockRef& block);
  // Opens all or nothing. If `device_index` differs from the sender's number for the device, they
  // are mapped for that one; otherwise for the device that they lie on.
  std::vector<std::unique_ptr<HoldRef>> open(std::span<const Message> messages, Duration timeout,
                                             std::optional<int> device_index = std::nullopt);
  // The two halves of open(), for a caller whose own work between them can fail.
  std::vector<std::unique_ptr<HoldRef>> open_unspent(
      std::span<const Message> messages, Duration timeout,
      std::optional<int> device_index = std::nullopt);
  void spend(std::span<const Message> messages, Duration timeout);
  // Another open of a block that has a lease here already: it only spends, and orders the current
  // stream of the device that the cached storage is for.
  void open_again(const Delivery& delivery, Duration timeout);
  void record_stream(Address address, Stream stream);

  void revoke(const Delivery& delivery, Duration timeout);
  size_t revoke_older_than(Duration age);
  // Whether the message has no reads left, and its block no holder.
  bool is_released(const Delivery& delivery, Duration timeout);
  // Messages sent from here that have reads left.
  size_t unopened();
  // Whether exiting now would leave no peer's stream waiting for one of ours.
  bool fences_passed();

  const Endpoint& endpoint();
  // Null if the peer is gone, or can't be reached.
  std::shared_ptr<const PeerRecords> records_of(const Peer& peer, Duration timeout);

  uint64_t references(Address address, Duration timeout);
  std::vector<SharedBlock> shared_blocks();
  Usage usage(const Driver& driver);

  // Takes back all that is free to be, without waiting.
  void collect();
  // The cheap part of that, which makes no system call.
  void catch_up();
  void empty_cache(PoolId only = kDefaultPool);
  void capture_ended();
  // Lets `peer` reach all memory of `home`'s that is or will be mapped here.
  void enable_peer_access(Driver& home, Driver& peer);
  // For a process that is about to exit. Waits a moment for peers to take what it has to tell them.
  void deliver_notices();
  // The same, and stops serving peers. For the end of the process, when no thread of ours may call
  // a driver.
  void stop_serving();
  // Removes our socket from the folder. stop_serving() does too.
  void leave_folder();

 private:
  friend class HoldRef;
  struct Sharing;
  // The host, and as many GPUs as PyTorch can number.
  static constexpr size_t kMostHeaps = 129;

  Stream current_stream(Driver& driver) override { return platform_.current_stream(driver); }
  std::string describe_limbo(const Driver& driver) override;
  void reclaim(Heap& heap, Urgency urgency) override;
  void entered_limbo(Slot slot) override;
  void extents_released(std::span<const ExtentId> extents) override;

  Sharing& sharing();
  // Acquire: pairs with the release in sharing().
  Sharing* sharing_if_started() const { return started_.load(std::memory_order_acquire); }
  std::vector<Heap*> all_heaps() const;
  Message send_one(Outgoing outgoing, Terms terms);
  std::vector<PeerFence> order_send(Address address, Stream stream, StreamFence mark);
  void collect_thoroughly();

  Platform& platform_;
  const Settings settings_;
  StreamFences fences_;
  Journal journal_;

  Mutex<LockRank::kStarting> mutex_;
  std::vector<std::unique_ptr<Heap>> heaps_;
  std::array<std::atomic<Heap*>, kMostHeaps> heap_by_index_{};
  std::unique_ptr<Sharing> sharing_;
  std::atomic<Sharing*> started_ = nullptr;
};

}  // namespace ipcrc
