#include "ipc/server.h"

#include "ipc/transport/identity.h"
#include "ipc/transport/watch_files.h"
#include "os/interrupt.h"

namespace ipcrc {
namespace {

// A holder unmaps in microseconds. One that has not after this long is stopped.
constexpr Duration kWithdrawalWait = std::chrono::seconds(1);
// Connections that have not sent a Hello. Without a limit, silent ones could use up our
// descriptors.
constexpr ptrdiff_t kMostUnregistered = 128;

}  // namespace

Server::Server(Endpoint& endpoint, std::vector<uid_t> allowed_uids, StreamFences& fences,
               Residences& residences, Owner& owner, Holder& holder, Publications& publications,
               AddUsage add_usage)
    : self_(endpoint.self),
      channel_table_(endpoint.channel_table),
      allowed_uids_(std::move(allowed_uids)),
      loop_(endpoint.loop),
      fences_(fences),
      residences_(residences),
      owner_(owner),
      holder_(holder),
      publications_(publications),
      add_usage_(std::move(add_usage)),
      listeners_(endpoint.rendezvous.listen(self_.name, !allowed_uids_.empty())) {
  for (const Socket& listener : listeners_) {
    loop_.watch(listener.fd(), [this, &listener] { accept_peer(listener); });
  }
}

void Server::accept_peer(const Socket& listener) {
  PacketSocket socket = listener.accept();
  if (!socket) return;
  try {
    // An early check, so that other users can't crowd out unregistered peers. The proof comes
    // later.
    check_uid(socket.credentials().uid, self_, allowed_uids_);
  } catch (const ShareError& error) {
    socket.send(Packet(Refusal::of(error)));
    return;
  }
  evict_an_unregistered_peer();
  const auto session = std::make_shared<Session>();
  session->socket = std::move(socket);
  loop_.watch(session->socket.fd(), [this, session] { serve(session); });
  std::lock_guard lock(mutex_);
  sessions_.push_back(session);
}

// Closes the oldest unregistered connection, if there are too many.
void Server::evict_an_unregistered_peer() {
  const auto is_unregistered = [](const SessionPtr& session) { return !session->watch; };
  std::unique_lock lock(mutex_);
  if (std::ranges::count_if(sessions_, is_unregistered) < kMostUnregistered) return;
  const SessionPtr oldest = *std::ranges::find_if(sessions_, is_unregistered);
  lock.unlock();
  // Without a refusal, the peer would conclude from the hang-up that we have died.
  oldest->socket.send(Packet(Refusal::of(peer_silent(self_))));
  end(oldest);
}

void Server::serve(const SessionPtr& session) {
  // A process that the peer started may keep its socket open after it.
  const auto has_ended = [&] {
    return session->socket.hung_up() || (session->watch && session->watch->exited());
  };
  // has_ended() makes system calls, so it runs after the answers that the peer is waiting for. The
  // next call then reads any notices that the peer sent before it ended.
  const bool ended = session->ended;
  std::unique_lock lock(mutex_);
  if (ended) session->outbox.clear();
  flush(*session);
  for (int turn = 0; session->outbox.empty(); ++turn) {
    if (turn == PacketSocket::kPacketsInATurn) return;
    lock.unlock();
    std::optional<Packet> request, reply;
    try {
      request = session->socket.receive();
      if (request) reply = answer(session, *request);
    } catch (const std::exception& error) {
      // The session stays: its peer may hold blocks, and would take a hang-up for our death.
      reply.emplace(Refusal::of(error), request ? request->request() : 0);
    }
    lock.lock();
    if (reply && !ended) post(*session, std::move(*reply));
    if (!request) break;
  }
  // A withdrawal may have filled the outbox meanwhile.
  const bool drained = session->outbox.empty();
  lock.unlock();
  if (ended && drained) return end(session);
  session->ended = has_ended();
}

std::optional<Packet> Server::answer(const SessionPtr& session, Packet& request) {
  if (!session->watch) return answer_unregistered(session, request);
  switch (request.type()) {
    case PacketType::kFetch:
      loop_.stay_awake();
      return hand_over(*session, request.as<Fetch>(), request.request());
    case PacketType::kInquire:
      return Packet(owner_.inquire(request.as<Inquire>()), request.request());
    case PacketType::kRedeem:
      return redeem(request.as<Redeem>(), request.request());
    case PacketType::kSpentOrphan:
      holder_.spent_orphan(request.as<SpentOrphan>());
      return std::nullopt;
    case PacketType::kForgot: {
      const uint64_t count = request.as<Forgot>().count;
      std::lock_guard lock(mutex_);
      session->unanswered_forgets -= std::min<uint64_t>(count, session->unanswered_forgets);
      forgotten_.notify_all();
      return std::nullopt;
    }
    case PacketType::kDoorbell:
      // The tick that follows every wake-up reads the tables.
      return std::nullopt;
    default:
      throw bad_message("is of an unknown type");
  }
}

Packet Server::answer_unregistered(const SessionPtr& session, Packet& request) {
  if (request.type() == PacketType::kDoorbell) return Packet(Doorbell{});
  if (request.type() == PacketType::kNudge) {
    residences_.poke();
    return Packet(Nudge{});
  }
  // A publication is for this user alone.
  const bool is_lookup = request.type() == PacketType::kLookup;
  check_proof(request.take_file(0), self_, is_lookup ? std::span<const uid_t>() : allowed_uids_);
  if (is_lookup) return publications_.answer(request.as<Lookup>());
  if (request.type() == PacketType::kRecall) return residences_.answer(request.as<Recall>());
  if (request.type() == PacketType::kSurvey) {
    UsageSummary summary;
    owner_.add_to(summary);
    holder_.add_to(summary);
    add_usage_(summary);
    return Packet(Report::of(summary));
  }
  if (request.type() == PacketType::kRevoke) {
    const Duration age(request.as<Revoke>().older_than_ns);
    return Packet(Revoked{holder_.revoke_older_than(age) + owner_.revoke_older_than(age)});
  }
  return welcome(session, request);
}

Packet Server::welcome(const SessionPtr& session, Packet& hello) {
  const auto [peer, watch_files] = hello.as<Hello>();
  const pid_t pid = session->socket.other_pid();
  auto handles = ProcessWatch::Handles::of_this_process();
  Packet welcome(Welcome{self_, watch_files_of(handles)});
  welcome.files.push_back(Descriptor::duplicate(owner_.ledger_file().get()));
  welcome.files.emplace_back();
  welcome.files.push_back(Descriptor::duplicate(fences_.file().get()));
  welcome.files.push_back(Descriptor::duplicate(channel_table_.get()));
  append_watch_files(welcome, std::move(handles));

  auto watch =
      std::make_shared<ProcessWatch>(take_watch_files(hello, 1, watch_files), peer.name, pid);
  if (watch->pidfd() >= 0) loop_.watch(watch->pidfd(), [this, session] { serve(session); });
  session->watch = watch;
  welcome.files[1] = owner_.admit(peer, pid, std::move(watch));
  return welcome;
}

Packet Server::hand_over(Session& session, const Fetch& fetch, uint64_t request) {
  const bool own = fetch.block.id.owner == self_;
  Extents extents{};
  Descriptor table;
  std::vector<Descriptor> files;
  size_t count = 0;
  for (const ExportableExtent& extent :
       own ? owner_.exportable_extents(fetch.block) : holder_.exportable_extents(fetch)) {
    if (extent.record.range.end() <= fetch.from) continue;
    if (count == kExtentsInAPacket) break;
    ExtentRecord& record = extents.records[count++] = extent.record;
    if (const ResidencePtr& residence = extent.residence) {
      if (!fetch.has_seat && !table) table = residence->table()->file_for_peer();
      if (fetch.has_seat || table) record.entry = residence->index();
      if (record.entry == ExtentRecord::kNoEntry && residence->is_asleep())
        throw asleep_everywhere(residence->region());
    }
    if (std::ranges::count(fetch.known, record.id) == 0) {
      auto [file, edition, handle] = extent.hand_over();
      record.handle = handle;
      if (file) record.edition = edition;
      if (file) files.push_back(std::move(file));
    }
    std::lock_guard lock(mutex_);
    if (own) session.fetched.emplace(extent.record.id, extent.record.range);
  }
  extents.has_table = static_cast<bool>(table);
  if (table) files.insert(files.begin(), std::move(table));
  Packet packet(extents, request);
  packet.files = std::move(files);
  return packet;
}

Packet Server::redeem(const Redeem& redeem, uint64_t request) {
  if (Delivery::is_past(redeem.expires)) throw peer_silent(self_);
  redeem.block.owner == self_ ? owner_.redeem(redeem.credit)
                              : holder_.redeem_orphan(redeem.block.owner, redeem.credit);
  return Packet(Redeemed{}, request);
}

void Server::end(const SessionPtr& session) {
  std::unique_lock lock(mutex_);
  std::erase(sessions_, session);
  session->unanswered_forgets = 0;
  forgotten_.notify_all();
  lock.unlock();
  loop_.unwatch(session->socket.fd());
  if (session->watch) {
    loop_.unwatch(session->watch->pidfd());
    session->watch->note_hang_up();
  }
}

void Server::post(Session& session, Packet packet) {
  if (session.outbox.empty()) {
    if (session.socket.send(packet) != Socket::Sent::kFull) return;
    loop_.set_events(session.socket.fd(), EPOLLOUT);
  }
  session.outbox.push_back(std::move(packet));
}

void Server::flush(Session& session) {
  if (session.outbox.empty()) return;
  const size_t waiting = session.outbox.size();
  while (session.socket.send(session.outbox.front()) != Socket::Sent::kFull) {
    session.outbox.pop_front();
    if (session.outbox.empty()) return loop_.set_events(session.socket.fd(), EPOLLIN);
  }
  if (session.outbox.size() == waiting) loop_.back_off();
}

void Server::withdraw(std::span<const ExtentId> extents) {
  std::unique_lock lock(mutex_);
  std::vector<SessionPtr> awaited;
  for (const SessionPtr& session : sessions_) {
    // A peer that has yet to answer an earlier call is not waited for again.
    const bool prompt = session->unanswered_forgets == 0;
    for (const ExtentId id : extents) {
      const auto fetched = session->fetched.extract(id);
      if (!fetched) continue;
      post(*session, Packet(Forget{{id, fetched.mapped()}}));
      ++session->unanswered_forgets;
    }
    if (prompt) awaited.push_back(session);
  }
  const auto answered = [&] {
    return std::ranges::all_of(awaited,
                               [](const auto& one) { return one->unanswered_forgets == 0; });
  };
  const Time deadline = Clock::now() + kWithdrawalWait;
  // No signal ends a wait on the condition, so it serves only the usual, prompt answer.
  if (forgotten_.wait_for(lock, kInterruptStep, answered)) return;
  while (!answered() && Clock::now() < deadline) {
    lock.unlock();
    if (!sleep_unless_interrupted(EventLoop::kPollStep)) return;
    lock.lock();
  }
}

}  // namespace ipcrc
