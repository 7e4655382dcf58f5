// Holds a stream back until a peer's fence has passed. Thread-safe.
//
// The stream waits on a gate: a counter of ours, which a thread keeps level with the peer's. So if
// the peer dies or takes too long, we can let our own streams go, and affect nobody else's.
// That thread makes no driver call: the driver may be busy with a call that waits for the stream.
#pragma once

#include "ipc/transport/connection.h"
#include "os/mutex.h"

namespace ipcrc {

class Gates {
 public:
  // A wait is given up once the peer's stream has not moved for `time`.
  struct Timeout {
    Duration time;
    // Whether the peer itself must have been stopped for that long too.
    bool only_if_stopped;
  };

  explicit Gates(Timeout timeout) : timeout_(timeout) {}
  ~Gates();

  // Queues at most one command. `stream` is not capturing.
  void hold_back(Stream stream, std::shared_ptr<const PeerRecords> peer, const PeerFence& fence);
  // For a fence whose process ended before we could map its counters.
  void give_up(const Peer& peer);

  // How many waits were given up. Relaxed: it orders nothing.
  uint64_t given_up() const { return given_up_.load(std::memory_order_relaxed); }

 private:
  using StreamKey = std::pair<Streams*, uint64_t>;

  struct Gate {
    std::shared_ptr<const PeerRecords> peer;
    uint32_t own_counter;
    // Our counter's value is the peer's plus this, so that it only rises, even when it is reused.
    uint64_t offset;
    uint64_t reached;
    uint64_t wanted;
    Time moved_at;
    // When the peer was last seen running, and when that was last checked.
    Time ran_at = moved_at;
    Time checked_at = moved_at;
    // The highest fence that each stream waits for already.
    std::map<StreamKey, uint64_t> queued = {};
  };
  using Key = std::pair<const PeerRecords*, uint64_t>;

  void run();
  bool follow(uint64_t counter, Gate& gate, bool check_peer);
  bool is_overdue(Gate& gate) const;
  void report_incomplete(const Peer& peer, const std::string& fate);

  const Timeout timeout_;
  std::atomic<uint64_t> given_up_ = 0;
  MappedCounters counters_{"ipcrc-gates"};

  Mutex<LockRank::kPeer> mutex_;
  Condition changed_;
  std::map<Key, Gate> gates_;
  std::vector<uint32_t> free_counters_;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace ipcrc
