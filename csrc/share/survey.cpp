#include "share/survey.h"

#include <poll.h>
#include <unistd.h>

#include "share/identity.h"
#include "share/interrupt.h"

namespace ipcrc {
namespace {

// So many are asked at once, which `ulimit -n 1024` allows.
constexpr size_t kAskedAtOnce = 512;

void send_with_proof(const Socket& socket, const Peer& peer, Packet request) {
  request.files.push_back(make_proof(peer));
  socket.send(request);
}

Packet await_answer(const Socket& socket, const Peer& peer, Time deadline) {
  while (true) {
    const bool ended = socket.hung_up();
    if (std::optional<Packet> answer = socket.receive()) return std::move(*answer);
    if (ended) throw peer_gone(peer);
    if (Clock::now() >= deadline) throw peer_silent(peer);
    pollfd readable{socket.fd(), POLLIN, 0};
    ::poll(&readable, 1, 10);
    check_for_interrupt();
  }
}

}  // namespace

std::vector<Surveyed> survey(const Rendezvous& rendezvous, Duration timeout) {
  std::vector<Surveyed> all;
  std::vector<std::pair<Surveyed, Socket>> asked;
  const auto take_answers = [&] {
    const Time deadline = Clock::now() + timeout;
    for (auto& [one, socket] : std::exchange(asked, {})) {
      try {
        one.report = await_answer(socket, {one.name, 0, one.pid}, deadline).as<Report>();
        // Older gVisor names the asker.
        if (one.pid == ::getpid()) one.pid = static_cast<pid_t>(one.report->pid);
      } catch (const ShareError& error) {
        if (error.kind() == ShareError::Kind::kPeerGone) continue;
        one.fault = error.what();
      }
      all.push_back(std::move(one));
    }
  };

  rendezvous.sweep();
  for (const uint64_t name : rendezvous.names()) {
    try {
      Socket socket = rendezvous.connect({name, 0, 0});
      if (!socket) continue;
      send_with_proof(socket, {name, 0, 0}, Packet(Survey{}));
      asked.emplace_back(Surveyed{name, socket.credentials().pid}, std::move(socket));
    } catch (const ShareError& error) {
      all.push_back({.name = name, .fault = error.what()});
    }
    if (asked.size() == kAskedAtOnce) take_answers();
  }
  take_answers();
  return all;
}

uint64_t revoke_in(const Rendezvous& rendezvous, const Peer& peer, Duration older_than,
                   Duration timeout) {
  const Socket socket = rendezvous.connect(peer);
  if (!socket) throw peer_gone(peer);
  send_with_proof(socket, peer, Packet(Revoke{older_than.count()}));
  return await_answer(socket, peer, Clock::now() + timeout).as<Revoked>().messages;
}

}  // namespace ipcrc
