#include "share/link.h"

namespace ipcrc {

PeerRecords::PeerRecords(const Peer& peer, Packet& welcome, pid_t pid)
    : peer(peer),
      ledger(welcome.take_file(0)),
      table(welcome.take_file(1)),
      counters(welcome.take_file(2), Words::kBytes, SharedMemory::Access::kRead),
      board(std::make_shared<SharedMemory>(welcome.take_file(3), Endpoint::kBoardBytes)),
      watch(welcome.files.size() > 4 ? welcome.take_file(4) : Descriptor(), pid) {}

std::shared_ptr<Link> Link::connect(Endpoint& endpoint, const Peer& peer, OnForget on_forget) {
  Service& service = endpoint.service;
  const std::shared_ptr<Link> link(new Link(service, peer, std::move(on_forget)));
  link->socket_ = endpoint.rendezvous.connect(peer);
  if (!link->socket_) {
    link->closed_ = true;
    return link;
  }
  Packet hello(Hello{endpoint.self});
  if (Descriptor pidfd = ProcessWatch::own_pidfd()) hello.files.push_back(std::move(pidfd));
  // If the peer has hung up already, the handler finds out why.
  if (link->socket_.send(hello) == Socket::Sent::kFull) throw peer_silent(peer);
  service.watch(link->socket_.fd(), [link] { link->on_readable(); });
  return link;
}

std::shared_ptr<PeerRecords> Link::await_welcome(Time deadline) {
  std::unique_lock lock(mutex_);
  if (!changed_.wait_until(lock, deadline, [this] { return records_ || closed(); })) {
    throw peer_silent(peer_);
  }
  if (failure_) std::rethrow_exception(failure_);
  return records_;
}

bool Link::failed() {
  std::lock_guard lock(mutex_);
  return failure_ != nullptr;
}

bool Link::closed_by_now() {
  std::lock_guard lock(mutex_);
  return closed() || socket_.hung_up();
}

Packet Link::exchange(const Packet& request, Time deadline) {
  std::unique_lock lock(mutex_);
  while (true) {
    const Socket::Sent sent = closed() ? Socket::Sent::kClosed : socket_.send(request);
    if (sent == Socket::Sent::kYes) break;
    if (sent == Socket::Sent::kClosed) throw peer_gone(peer_);
    if (Clock::now() >= deadline) throw peer_silent(peer_);
    changed_.wait_for(lock, Service::kPollStep);
  }
  const auto entry = answers_.try_emplace(request.request()).first;
  lock.unlock();
  const Time awake_until = service_.stay_awake();
  while (last_answered_.load(std::memory_order_relaxed) < request.request() &&
         Clock::now() < awake_until) {
  }
  lock.lock();
  changed_.wait_until(lock, deadline, [&] { return entry->second || closed(); });
  std::optional<Packet> answer = std::move(answers_.extract(entry).mapped());
  if (!answer) throw closed() ? peer_gone(peer_) : peer_silent(peer_);
  return std::move(*answer);
}

void Link::tell(const Packet& packet) {
  std::lock_guard lock(mutex_);
  if (!closed()) socket_.send(packet);
}

void Link::on_readable() {
  if (closed()) return;
  // Asked first, so that nothing which the peer sent before hanging up is missed.
  const bool ended = socket_.hung_up() || (records_ && records_->watch.gone());
  // A talkative peer must not keep the thread from the others.
  for (int turn = 0; turn < Socket::kPacketsInATurn; ++turn) {
    try {
      std::optional<Packet> packet = socket_.receive();
      if (!packet) return ended ? close() : void();
      on_packet(std::move(*packet));
      if (closed()) return;
    } catch (const std::exception&) {
      // A damaged packet is used up. Whoever waits for it times out, and the link stays.
      if (records_) continue;
      std::unique_lock lock(mutex_);
      failure_ = std::current_exception();
      lock.unlock();
      return close();
    }
  }
}

void Link::on_packet(Packet packet) {
  if (!records_) return on_welcome(packet);
  if (packet.type() == PacketType::kForget) {
    on_forget_(packet.as<Forget>().extent);
    return tell(Packet(Forgot{}));
  }
  const uint64_t request = packet.request();
  std::unique_lock lock(mutex_);
  // Nobody waits for an answer that comes too late.
  if (const auto entry = answers_.find(request); entry != answers_.end())
    entry->second = std::move(packet);
  lock.unlock();
  last_answered_.store(request, std::memory_order_relaxed);
  changed_.notify_all();
  service_.stay_awake();
}

void Link::on_welcome(Packet& packet) {
  // Somebody else has the name, so its owner has ended.
  if (packet.as<Welcome>().peer != peer_) return close();
  auto records = std::make_shared<PeerRecords>(peer_, packet, socket_.credentials().pid);
  if (const Descriptor& pidfd = records->watch.pidfd()) {
    service_.watch(pidfd.get(), [link = shared_from_this()] { link->on_readable(); });
  }
  std::lock_guard lock(mutex_);
  records_ = std::move(records);
  changed_.notify_all();
}

void Link::close() {
  service_.unwatch(socket_.fd());
  if (records_) {
    service_.unwatch(records_->watch.pidfd().get());
    records_->watch.note_hang_up();
  }
  std::lock_guard lock(mutex_);
  socket_ = {};
  closed_.store(true, std::memory_order_release);
  changed_.notify_all();
}

}  // namespace ipcrc
