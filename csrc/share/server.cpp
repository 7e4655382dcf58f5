#include "share/server.h"

#include <unistd.h>

#include <fstream>

namespace ipcrc {
namespace {

// A holder unmaps in microseconds. One that has not after this long is stopped.
constexpr Duration kWithdrawalWait = std::chrono::seconds(1);
// Connections that have not said hello. Without a limit, silent ones could use up our descriptors.
constexpr ptrdiff_t kMostStrangers = 128;

// In a user namespace that maps nobody, every user has the same id as we do.
bool users_can_be_told_apart() {
  std::ifstream map("/proc/self/uid_map");
  return !map || map.peek() != EOF;
}

}  // namespace

Server::Server(Endpoint& endpoint, std::vector<uid_t> allowed_uids, Marks& marks, Owner& owner,
               Holder& holder)
    : self_(endpoint.self),
      board_(endpoint.board),
      allowed_uids_(std::move(allowed_uids)),
      service_(endpoint.service),
      marks_(marks),
      owner_(owner),
      holder_(holder),
      listeners_(endpoint.rendezvous.listen(self_.name, !allowed_uids_.empty())) {
  for (const Socket& listener : listeners_) {
    service_.watch(listener.fd(), [this, &listener] { accept_peer(listener); });
  }
}

bool Server::may_enter(uid_t uid, const Socket& listener) const {
  if (std::ranges::count(allowed_uids_, uid) > 0) return true;
  // The kernel has checked the real user against the mode of a socket's file.
  const bool checked_already = &listener != &listeners_[0] && allowed_uids_.empty();
  return uid == ::geteuid() && (checked_already || users_can_be_told_apart());
}

void Server::accept_peer(const Socket& listener) {
  Socket socket = listener.accept();
  if (!socket) return;
  if (const uid_t uid = socket.credentials().uid; !may_enter(uid, listener)) {
    socket.send(Packet(Refusal::of(another_user(self_, uid))));
    return;
  }
  turn_away_a_stranger();
  const auto session = std::make_shared<Session>();
  session->socket = std::move(socket);
  service_.watch(session->socket.fd(), [this, session] { serve(session); });
  std::lock_guard lock(mutex_);
  sessions_.push_back(session);
}

// The one that has been silent for longest, if there are too many.
void Server::turn_away_a_stranger() {
  const auto is_stranger = [](const SessionPtr& session) { return !session->watch; };
  std::unique_lock lock(mutex_);
  if (std::ranges::count_if(sessions_, is_stranger) < kMostStrangers) return;
  const SessionPtr oldest = *std::ranges::find_if(sessions_, is_stranger);
  lock.unlock();
  // It would take a bare hang-up for our death.
  oldest->socket.send(Packet(Refusal::of(peer_silent(self_))));
  end(oldest);
}

void Server::serve(const SessionPtr& session) {
  std::unique_lock lock(mutex_);
  flush(*session);
  for (int turn = 0; session->outbox.empty(); ++turn) {
    if (turn == Socket::kPacketsInATurn) return;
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
  if (!session->watch) return answer_stranger(session, request);
  switch (request.type()) {
    case PacketType::kFetch:
      service_.stay_awake();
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

Packet Server::answer_stranger(const SessionPtr& session, Packet& request) {
  if (request.type() == PacketType::kSurvey) {
    Census census;
    owner_.count_into(census);
    holder_.count_into(census);
    return Packet(Report::of(census));
  }
  if (request.type() == PacketType::kRevoke) {
    const Duration age(request.as<Revoke>().older_than_ns);
    return Packet(Revoked{holder_.revoke_older_than(age) + owner_.revoke_older_than(age)});
  }
  return welcome(session, request);
}

Packet Server::welcome(const SessionPtr& session, Packet& hello) {
  const Peer peer = hello.as<Hello>().peer;
  const pid_t pid = session->socket.credentials().pid;
  Packet welcome(Welcome{self_});
  welcome.files.push_back(Descriptor::duplicate(owner_.ledger_file().get()));
  welcome.files.emplace_back();
  welcome.files.push_back(Descriptor::duplicate(marks_.file().get()));
  welcome.files.push_back(Descriptor::duplicate(board_.get()));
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
