#include "share/server.h"

#include <unistd.h>

namespace ipcrc {
namespace {

// A holder unmaps in microseconds. One that has not after this long is stopped.
constexpr Duration kWithdrawalWait = std::chrono::seconds(1);
// So that one talkative peer can't keep the thread from the others.
constexpr int kPacketsInATurn = 64;

}  // namespace

Server::Server(const Peer& self, std::vector<uid_t> allowed_uids, Service& service, Marks& marks,
               Owner& owner, Holder& holder)
    : self_(self),
      allowed_uids_(std::move(allowed_uids)),
      service_(service),
      marks_(marks),
      owner_(owner),
      holder_(holder),
      listener_(Socket::listen(self)) {
  service_.watch(listener_.fd(), [this] { accept_peers(); });
}

void Server::accept_peers() {
  Socket socket = listener_.accept();
  if (!socket) return;
  const uid_t uid = socket.credentials().uid;
  if (uid != ::geteuid() && std::ranges::count(allowed_uids_, uid) == 0) {
    socket.send(Packet(Refusal::of(std::runtime_error(
        self_.describe() + " belongs to another user. To let this one in, start it with " +
        "TORCH_IPCRC_ALLOW_UIDS=" + std::to_string(uid) + "."))));
    return;
  }
  const auto session = std::make_shared<Session>();
  session->socket = std::move(socket);
  service_.watch(session->socket.fd(), [this, session] { serve(session); });
  std::lock_guard lock(mutex_);
  sessions_.push_back(session);
}

void Server::serve(const SessionPtr& session) {
  std::unique_lock lock(mutex_);
  flush(*session);
  for (int turn = 0; session->outbox.empty(); ++turn) {
    if (turn == kPacketsInATurn) return;
    lock.unlock();
    std::optional<Packet> request, reply;
    try {
      request = session->socket.receive();
      if (request) reply = answer(session, *request);
    } catch (const std::exception& error) {
      // The session stays: its peer may hold blocks, and would take a closed link for our death.
      reply.emplace(Refusal::of(error), request ? request->request() : 0);
    }
    lock.lock();
    if (reply) post(*session, std::move(*reply));
    if (!request) break;
  }
  lock.unlock();
  if (session->socket.hung_up()) end(session);
}

std::optional<Packet> Server::answer(const SessionPtr& session, Packet& request) {
  if (!session->watch) return welcome(session, request);
  switch (request.type()) {
    case PacketType::kFetch:
      return hand_over(*session, request.as<Fetch>(), request.request());
    case PacketType::kInquire:
      return Packet(owner_.standing(request.as<Inquire>()), request.request());
    case PacketType::kSpentOrphan:
      holder_.spent_orphan(request.as<SpentOrphan>());
      return std::nullopt;
    case PacketType::kForgot: {
      std::lock_guard lock(mutex_);
      session->unanswered_forgets -= session->unanswered_forgets > 0;
      forgotten_.notify_all();
      return std::nullopt;
    }
    case PacketType::kBell:
      // The tick that follows every wake-up reads the tables.
      return std::nullopt;
    default:
      throw bad_message("is of an unknown type");
  }
}

Packet Server::welcome(const SessionPtr& session, Packet& hello) {
  const Peer peer = hello.as<Hello>().peer;
  const pid_t pid = session->socket.credentials().pid;
  Packet welcome(Welcome{self_});
  welcome.files.push_back(Descriptor::duplicate(owner_.ledger_file().get()));
  welcome.files.emplace_back();
  welcome.files.push_back(Descriptor::duplicate(marks_.file().get()));
  if (Descriptor pidfd = ProcessWatch::own_pidfd()) welcome.files.push_back(std::move(pidfd));

  auto watch =
      std::make_shared<ProcessWatch>(hello.files.empty() ? Descriptor() : hello.take_file(0), pid);
  // A process that the peer started may keep its socket open after it.
  if (watch->pidfd()) service_.watch(watch->pidfd().get(), [this, session] { end(session); });
  session->watch = watch;
  welcome.files[1] = owner_.admit(peer, pid, std::move(watch));
  return welcome;
}

Packet Server::hand_over(Session& session, const Fetch& fetch, uint64_t request) {
  const bool own = fetch.block.id.owner == self_;
  Extents extents{};
  std::vector<Descriptor> files;
  size_t count = 0;
  for (const Offer& offer : own ? owner_.offer(fetch.block) : holder_.offer(fetch)) {
    if (offer.record.range.end() <= fetch.from) continue;
    if (count == kExtentsInAPacket) break;
    extents.records[count++] = offer.record;
    if (std::ranges::count(fetch.known, offer.record.id) == 0) files.push_back(offer.file());
    std::lock_guard lock(mutex_);
    if (own) session.fetched.emplace(offer.record.id, offer.record.range);
  }
  Packet packet(extents, request);
  packet.files = std::move(files);
  return packet;
}

void Server::end(const SessionPtr& session) {
  std::unique_lock lock(mutex_);
  std::erase(sessions_, session);
  session->unanswered_forgets = 0;
  forgotten_.notify_all();
  lock.unlock();
  service_.unwatch(session->socket.fd());
  if (session->watch) {
    service_.unwatch(session->watch->pidfd().get());
    session->watch->note_hang_up();
  }
}

void Server::post(Session& session, Packet packet) {
  if (session.outbox.empty()) {
    if (session.socket.send(packet) != Socket::Sent::kFull) return;
    service_.set_writing(session.socket.fd(), true);
  }
  session.outbox.push_back(std::move(packet));
}

void Server::flush(Session& session) {
  if (session.outbox.empty()) return;
  while (session.socket.send(session.outbox.front()) != Socket::Sent::kFull) {
    session.outbox.pop_front();
    if (session.outbox.empty()) return service_.set_writing(session.socket.fd(), false);
  }
}

void Server::withdraw(std::span<const ExtentId> extents) {
  std::unique_lock lock(mutex_);
  std::vector<SessionPtr> awaited;
  for (const SessionPtr& session : sessions_) {
    // One that has yet to answer an earlier call is not waited for again.
    const bool prompt = session->unanswered_forgets == 0;
    for (const ExtentId id : extents) {
      const auto fetched = session->fetched.extract(id);
      if (!fetched) continue;
      post(*session, Packet(Forget{{id, fetched.mapped()}}));
      ++session->unanswered_forgets;
    }
    if (prompt) awaited.push_back(session);
  }
  forgotten_.wait_for(lock, kWithdrawalWait, [&] {
    return std::ranges::all_of(awaited,
                               [](const auto& one) { return one->unanswered_forgets == 0; });
  });
}

}  // namespace ipcrc
