#include "ipc/transport/connection.h"

#include "ipc/transport/identity.h"
#include "ipc/transport/watch_files.h"
#include "os/interrupt.h"

namespace ipcrc {

PeerRecords::PeerRecords(const Peer& peer, Packet& welcome, pid_t pid)
    : peer(peer),
      ledger(welcome.take_file(0)),
      table(welcome.take_file(1)),
      counters(welcome.take_file(2), MappedCounters::kBytes, SharedMemory::Access::kRead),
      channel_table(
          std::make_shared<SharedMemory>(welcome.take_file(3), Endpoint::kChannelTableBytes)),
      watch(take_watch_files(welcome, 4, welcome.as<Welcome>().watch_files), peer.name, pid) {}

std::shared_ptr<Connection> Connection::connect(Endpoint& endpoint, const Peer& peer,
                                                OnForget on_forget) {
  EventLoop& loop = endpoint.loop;
  const std::shared_ptr<Connection> connection(new Connection(loop, peer, std::move(on_forget)));
  // Prepared before connecting, since a server evicts connections that are slow to send a Hello.
  auto handles = ProcessWatch::Handles::of_this_process();
  Packet hello(Hello{endpoint.self, watch_files_of(handles)});
  hello.files.push_back(make_proof(peer));
  append_watch_files(hello, std::move(handles));
  connection->socket_ = endpoint.rendezvous.connect(peer);
  if (!connection->socket_) {
    connection->closed_ = true;
    return connection;
  }
  // If the peer has hung up already, the handler finds out why.
  if (connection->socket_.send(hello) == Socket::Sent::kFull) connection->hello_ = std::move(hello);
  std::lock_guard lock(connection->mutex_);
  loop.watch(connection->socket_.fd(), [connection] { connection->on_ready(); });
  connection->send_waiting();
  return connection;
}

template <class Done>
bool Connection::wait(std::unique_lock<Mutex<LockRank::kPeer>>& lock, Time deadline, Done done) {
  while (!changed_.wait_until(lock, std::min(deadline, Clock::now() + kInterruptStep), done)) {
    if (Clock::now() >= deadline) return false;
    lock.unlock();
    loop_.run_signal_handlers();
    lock.lock();
  }
  return true;
}

std::shared_ptr<PeerRecords> Connection::await_welcome(Time deadline) {
  std::unique_lock lock(mutex_);
  if (!wait(lock, deadline, [this] { return records_ || closed(); })) {
    throw peer_silent(peer_);
  }
  if (failure_) std::rethrow_exception(failure_);
  return records_;
}

bool Connection::failed() {
  std::lock_guard lock(mutex_);
  return failure_ != nullptr;
}

bool Connection::closed_by_now() {
  std::lock_guard lock(mutex_);
  return closed() || socket_.hung_up();
}

Packet Connection::exchange(const Packet& request, Time deadline) {
  std::unique_lock lock(mutex_);
  while (true) {
    const Socket::Sent sent = closed() ? Socket::Sent::kClosed : socket_.send(request);
    if (sent == Socket::Sent::kYes) break;
    if (sent == Socket::Sent::kClosed) throw peer_gone(peer_);
    if (Clock::now() >= deadline) throw peer_silent(peer_);
    lock.unlock();
    std::this_thread::sleep_for(EventLoop::kPollStep);
    loop_.run_signal_handlers();
    lock.lock();
  }
  const auto entry = answers_.try_emplace(request.request()).first;
  lock.unlock();
  const Time awake_until = loop_.stay_awake();
  while (last_answered_.load(std::memory_order_relaxed) < request.request() &&
         Clock::now() < awake_until) {
  }
  lock.lock();
  try {
    wait(lock, deadline, [&] { return entry->second || closed(); });
  } catch (...) {
    // A fork may have caught the lock held.
    if (inherited()) throw;
    lock.lock();
    answers_.erase(entry);
    throw;
  }
  std::optional<Packet> answer = std::move(answers_.extract(entry).mapped());
  if (!answer) throw closed() ? peer_gone(peer_) : peer_silent(peer_);
  return std::move(*answer);
}

bool Connection::has_notices() {
  std::lock_guard lock(mutex_);
  return !notices_.empty();
}

void Connection::send_waiting() {
  if (hello_ && socket_.send(*hello_) != Socket::Sent::kFull) hello_.reset();
  if (!hello_) notices_.send(socket_);
  const bool some_left = hello_ || !notices_.empty();
  if (awaits_room_ == some_left) return;
  // Keep reading too: the peer reads nothing while it has unsent packets for us.
  loop_.set_events(socket_.fd(), some_left ? EPOLLIN | EPOLLOUT : EPOLLIN);
  awaits_room_ = some_left;
}

void Connection::on_ready() {
  if (closed()) return;
  if (std::lock_guard lock(mutex_); awaits_room_) {
    send_waiting();
    if (hello_) loop_.back_off();
  }
  // Asked first, so that nothing which the peer sent before hanging up is missed.
  const bool ended = socket_.hung_up() || (records_ && records_->watch.exited());
  // A peer that sends without pause must not starve the others.
  for (int turn = 0; turn < PacketSocket::kPacketsInATurn; ++turn) {
    try {
      std::optional<Packet> packet = socket_.receive();
      if (!packet) return ended ? close() : void();
      on_packet(std::move(*packet));
      if (closed()) return;
    } catch (const std::exception&) {
      // A damaged packet is used up. Whoever waits for it times out, and the connection stays.
      if (records_) continue;
      std::unique_lock lock(mutex_);
      failure_ = std::current_exception();
      lock.unlock();
      return close();
    }
  }
}

void Connection::on_packet(Packet packet) {
  if (!records_) return on_welcome(packet);
  if (packet.type() == PacketType::kForget) {
    on_forget_(packet.as<Forget>().extent);
    return tell(Forgot{});
  }
  const uint64_t request = packet.request();
  std::unique_lock lock(mutex_);
  // Nobody waits for an answer that comes too late.
  if (const auto entry = answers_.find(request); entry != answers_.end())
    entry->second = std::move(packet);
  lock.unlock();
  last_answered_.store(request, std::memory_order_relaxed);
  changed_.notify_all();
  loop_.stay_awake();
}

void Connection::on_welcome(Packet& packet) {
  // Another process listens under the name, so the peer has ended.
  if (packet.as<Welcome>().peer != peer_) return close();
  auto records = std::make_shared<PeerRecords>(peer_, packet, socket_.other_pid());
  if (const int pidfd = records->watch.pidfd(); pidfd >= 0) {
    loop_.watch(pidfd, [connection = shared_from_this()] { connection->on_ready(); });
  }
  std::lock_guard lock(mutex_);
  records_ = std::move(records);
  changed_.notify_all();
}

void Connection::close() {
  if (records_) {
    loop_.unwatch(records_->watch.pidfd());
    records_->watch.note_hang_up();
  }
  // Under the lock, or a notice could ask for room in a socket that is no longer watched.
  std::lock_guard lock(mutex_);
  loop_.unwatch(socket_.fd());
  hello_.reset();
  notices_ = {};
  socket_ = {};
  closed_.store(true, std::memory_order_release);
  changed_.notify_all();
}

}  // namespace ipcrc
