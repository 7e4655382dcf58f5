// The listening side: admits peers, and answers their packets on the service thread.
#pragma once

#include <deque>
#include <span>
#include <unordered_map>

#include "ipc/holder/holder.h"
#include "ipc/owner/owner.h"
#include "ipc/publication/publications.h"
#include "os/mutex.h"

namespace ipcrc {

class Server {
 public:
  // Adds what the rest of the process has to say to a survey. It must not block.
  using AddUsage = std::function<void(UsageSummary&)>;

  // Processes of this user and of `allowed_uids` are served, and no others.
  Server(Endpoint& endpoint, std::vector<uid_t> allowed_uids, StreamFences& fences,
         Residences& residences, Owner& owner, Holder& holder, Publications& publications,
         AddUsage add_usage);

  // Has every holder unmap these extents, and waits a short while for them to, or until Ctrl-C.
  // Thread-safe.
  void withdraw(std::span<const ExtentId> extents);

 private:
  struct Session {
    PacketSocket socket;
    // Null until the peer has said hello.
    std::shared_ptr<ProcessWatch> watch;
    // Only the service thread uses it.
    bool ended = false;
    // While it is not empty, nothing more is read from the peer.
    std::deque<Packet> outbox;
    std::unordered_map<ExtentId, Range> fetched;
    size_t unanswered_forgets = 0;
  };
  using SessionPtr = std::shared_ptr<Session>;

  void accept_peer(const Socket& listener);
  void evict_an_unregistered_peer();
  void serve(const SessionPtr& session);
  std::optional<Packet> answer(const SessionPtr& session, Packet& request);
  Packet answer_unregistered(const SessionPtr& session, Packet& request);
  Packet welcome(const SessionPtr& session, Packet& hello);
  Packet hand_over(Session& session, const Fetch& fetch, uint64_t request);
  Packet redeem(const Redeem& redeem, uint64_t request);
  void end(const SessionPtr& session);

  // These need the lock.
  void post(Session& session, Packet packet);
  void flush(Session& session);

  const Peer self_;
  const Descriptor& channel_table_;
  const std::vector<uid_t> allowed_uids_;
  EventLoop& loop_;
  StreamFences& fences_;
  Residences& residences_;
  Owner& owner_;
  Holder& holder_;
  Publications& publications_;
  const AddUsage add_usage_;
  const std::vector<Socket> listeners_;

  // Guards the sessions' list, and the last three members of each.
  Mutex<LockRank::kSharing> mutex_;
  Condition forgotten_;
  std::vector<SessionPtr> sessions_;
};

}  // namespace ipcrc
