// One rank's end of a window: every rank's buffer as it is mapped here, and a channel each way.
// docs/windows.md says how it behaves. It is set up by one thread, and is thread-safe after that.
#pragma once

#include "heap/heap.h"
#include "ipc/node.h"
#include "os/mutex.h"
#include "window/channel_table.h"

namespace ipcrc {

class Window {
 public:
  struct Spec {
    Driver& driver;
    // Null for the host.
    Kernels* kernels;
    Range buffer;
    // Whether the window keeps the buffer's block from being reused.
    bool owning;
    uint32_t rank;
    uint32_t size;
  };

  Window(Node& node, ChannelTable& channel_table, const Spec& spec);
  // May run on any thread, once is_done().
  ~Window();

  // Setting up: every rank connects to every rank's offer, and finishes once all have.
  std::string offer() const;
  // If the rank is out of reach, that is an error only for the calls that name it.
  void connect(uint32_t rank, std::string_view offer, Duration timeout);
  void finish_connecting();

  // These are ordered on the current stream, and throw if the rank is gone or out of reach.
  void put(int64_t rank, size_t offset, Range from);
  void signal(int64_t rank);
  // On the host it waits, and returns false if `limit` passes first.
  bool wait_signal(int64_t rank, Duration limit);
  // For the program's own use, which must be between a pin() and an unpin().
  Range buffer_of(int64_t rank);
  // The same as an ordinary received block, or null if that rank's window is not owning.
  std::unique_ptr<HoldRef> hold_ref_of(int64_t rank);

  Driver& driver() const { return spec_.driver; }

  // A new window has one pin. Only the program's own threads may unpin, since unpin() records
  // fences.
  void pin();
  void unpin();
  bool in_graphs() const { return graph_token_.use_count() > 1; }
  // Whether no pin, graph or stream can use it any more.
  bool is_done();
  // Lets streams go that wait for a rank that is gone, or that has been silent for `timeout`.
  void watch_ranks(Duration timeout);

 private:
  struct Rank {
    // Null for this rank, and for one that is out of reach.
    std::shared_ptr<const PeerRecords> records;
    Peer peer{};
    ChannelRef from, to;
    Range buffer;
    // Why there is no buffer, if there is none.
    std::string fault;
    // `message` and `ref` keep the buffer of an owning rank, and `imports` that of any other.
    std::optional<Message> message;
    std::unique_ptr<HoldRef> ref;
    ImportList imports;

    // These change after the setting up, under the lock.
    bool abandonment_reported = false;
    uint64_t taken_then = 0;
    Time waiting_since = kNever;
  };

  void open_buffer(Rank& rank, Message message, bool owning, Duration timeout);
  Rank& usable(int64_t rank, bool to_wait = false);
  Range checked_buffer(const Rank& rank) const;
  ShareError broken(const Rank& rank) const;
  StreamHandle use_current_stream();

  Node& node_;
  ChannelTable& channel_table_;
  const Spec spec_;
  // Peers keep their mappings of the buffer, even if they don't hold its block.
  const std::shared_ptr<void> awake_ = Heap::keep_awake(spec_.buffer);
  const uint64_t key_ = Peer::random().name << 1 | 2;
  std::optional<Message> message_;
  std::vector<uint32_t> channels_;
  std::vector<Rank> ranks_;
  // A buffer's private pool, which a window that is not owning keeps mapped.
  PoolId kept_pool_ = kDefaultPool;
  PrivatePools* pools_ = nullptr;
  const std::shared_ptr<void> graph_token_ = std::make_shared<char>();

  Mutex<LockRank::kWindow> mutex_;
  size_t pins_ = 1;
  StreamSet used_streams_;
  std::vector<StreamFence> last_uses_;
};

}  // namespace ipcrc
