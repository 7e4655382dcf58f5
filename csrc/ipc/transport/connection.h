// This process's connection to a peer that it has had a message from. Thread-safe.
//
// The peer reads a closed connection as a sign that we are dying, so it stays open while the peer
// lives.
#pragma once

#include "ipc/transport/endpoint.h"
#include "ipc/transport/notices.h"
#include "ipc/wire/ledger.h"
#include "os/mutex.h"
#include "os/process_watch.h"

namespace ipcrc {

// What a peer shares with those that it has welcomed. It stays readable after the peer has ended.
struct PeerRecords {
  PeerRecords(const Peer& peer, Packet& welcome, pid_t pid);

  // Acquire: pairs with the store by the peer's stream.
  uint64_t counter(uint64_t index) const {
    return counters.as<Word>()[index].load(std::memory_order_acquire);
  }

  bool has_passed(const PeerFence& fence) const { return counter(fence.counter) >= fence.value; }

  const Peer peer;
  const Ledger ledger;
  HolderTable table;
  const SharedMemory counters;
  const std::shared_ptr<const SharedMemory> channel_table;
  ProcessWatch watch;
};

class Connection : public std::enable_shared_from_this<Connection> {
 public:
  // Runs on the service thread, when the peer has released an extent.
  using OnForget = std::function<void(const ExtentRecord&)>;

  // Begins to register with `peer`. The connection is closed from the start if nobody listens
  // there.
  static std::shared_ptr<Connection> connect(Endpoint& endpoint, const Peer& peer,
                                             OnForget on_forget);

  // Null if the peer ended before it answered. Throws if it is silent, or has refused us.
  std::shared_ptr<PeerRecords> await_welcome(Time deadline);
  // Whether the handshake went wrong, so that a new connection would be worth a try.
  bool failed();

  // Acquire: pairs with the release in close().
  bool closed() const { return closed_.load(std::memory_order_acquire); }
  // The same, without waiting for the service thread to notice.
  bool closed_by_now();
  // See EventLoop::run_signal_handlers().
  bool inherited() const { return loop_.inherited(); }

  // Returns the answer. Throws PeerGone or Timeout.
  template <class Request>
  Packet ask(const Request& request, Time deadline) {
    // Relaxed: it orders nothing.
    return exchange(Packet(request, last_request_.fetch_add(1, std::memory_order_relaxed) + 1),
                    deadline);
  }
  // Never waits. The notice arrives unless one of the two processes ends first.
  template <class Notice>
  void tell(const Notice& notice) {
    std::lock_guard lock(mutex_);
    if (closed()) return;
    notices_.add(notice);
    if (!awaits_room_) send_waiting();
  }
  // Whether some notices are not yet in the socket, and so would be lost at exit.
  bool has_notices();

 private:
  Connection(EventLoop& loop, const Peer& peer, OnForget on_forget)
      : loop_(loop), peer_(peer), on_forget_(std::move(on_forget)) {}

  Packet exchange(const Packet& request, Time deadline);
  // As condition_variable::wait_until, and runs the program's signal handlers meanwhile. If they
  // throw, `lock` is unlocked.
  template <class Done>
  bool wait(std::unique_lock<Mutex<LockRank::kPeer>>& lock, Time deadline, Done done);
  // Needs the lock.
  void send_waiting();
  void on_ready();
  void on_packet(Packet packet);
  void on_welcome(Packet& packet);
  void close();

  EventLoop& loop_;
  const Peer peer_;
  const OnForget on_forget_;
  std::atomic<uint64_t> last_request_ = 0;
  std::atomic<bool> closed_ = false;
  // Relaxed: a hint for a thread that then takes the lock.
  std::atomic<uint64_t> last_answered_ = 0;

  Mutex<LockRank::kPeer> mutex_;
  Condition changed_;
  // Only the service thread changes these two, so it reads them without the lock.
  PacketSocket socket_;
  std::shared_ptr<PeerRecords> records_;
  std::exception_ptr failure_;
  // Kept until it is sent: Linux refuses descriptors while their user has `ulimit -n` in flight.
  std::optional<Packet> hello_;
  Notices notices_;
  // Whether the service thread is to send `hello_` and `notices_` when the socket has room.
  bool awaits_room_ = false;
  std::map<uint64_t, std::optional<Packet>> answers_;
};

}  // namespace ipcrc
