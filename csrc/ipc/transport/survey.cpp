#include "ipc/transport/survey.h"

#include <poll.h>
#include <unistd.h>

#include <thread>

#include "ipc/transport/identity.h"
#include "os/interrupt.h"

namespace ipcrc {
namespace {

// How many processes are asked at once. It fits within `ulimit -n 1024`.
constexpr size_t kAskedAtOnce = 512;

// The caller has sent a Doorbell, and the request waits for it to come back. A proof that a stopped
// peer never read would stay in flight after we have ended, and enough of those keep all of this
// user's programs from passing descriptors.
void send_with_proof(const PacketSocket& socket, const Peer& peer, Packet request, Time deadline) {
  await_answer(socket, peer, deadline).as<Doorbell>();
  request.files.push_back(make_proof(peer));
  while (socket.send(request) == Socket::Sent::kFull) {
    if (Clock::now() >= deadline) throw peer_silent(peer);
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
    check_for_interrupt();
  }
}

}  // namespace

Packet await_answer(const PacketSocket& socket, const Peer& peer, Time deadline) {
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

std::vector<Surveyed> survey(const Rendezvous& rendezvous, Duration timeout) {
  std::vector<Surveyed> all;
  std::vector<std::pair<Surveyed, PacketSocket>> asked;
  // One deadline serves all, so silent ones don't add up. Whoever fails the step leaves `asked`.
  const auto with_each = [&](auto step) {
    const Time deadline = Clock::now() + timeout;
    for (auto& [one, socket] : std::exchange(asked, {})) {
      try {
        step(one, socket, Peer{one.name, 0, one.pid}, deadline);
        asked.emplace_back(std::move(one), std::move(socket));
      } catch (const ShareError& error) {
        if (error.kind() == ShareError::Kind::kPeerGone) continue;
        one.fault = error.what();
        all.push_back(std::move(one));
      }
    }
  };
  const auto take_answers = [&] {
    with_each([](Surveyed&, const PacketSocket& socket, const Peer& peer, Time deadline) {
      send_with_proof(socket, peer, Packet(Survey{}), deadline);
    });
    with_each([](Surveyed& one, const PacketSocket& socket, const Peer& peer, Time deadline) {
      one.report = await_answer(socket, peer, deadline).as<Report>();
      // Older gVisor's credentials give our own pid.
      if (one.pid == ::getpid()) one.pid = static_cast<pid_t>(one.report->pid);
    });
    for (auto& [one, socket] : std::exchange(asked, {})) all.push_back(std::move(one));
  };

  rendezvous.sweep();
  for (const uint64_t name : rendezvous.names()) {
    try {
      PacketSocket socket = rendezvous.connect({name, 0, 0});
      if (!socket) continue;
      socket.send(Packet(Doorbell{}));
      asked.emplace_back(Surveyed{name, socket.credentials().pid}, std::move(socket));
    } catch (const ShareError& error) {
      all.push_back({.name = name, .fault = error.what()});
    }
    if (asked.size() == kAskedAtOnce) take_answers();
  }
  take_answers();
  return all;
}

Packet ask_once(const Rendezvous& rendezvous, const Peer& peer, Packet request, Duration timeout) {
  const PacketSocket socket = rendezvous.connect(peer);
  if (!socket) throw peer_gone(peer);
  const Time deadline = Clock::now() + timeout;
  socket.send(Packet(Doorbell{}));
  send_with_proof(socket, peer, std::move(request), deadline);
  return await_answer(socket, peer, deadline);
}

uint64_t revoke_in(const Rendezvous& rendezvous, const Peer& peer, Duration older_than,
                   Duration timeout) {
  const Revoke revoke{older_than.count()};
  return ask_once(rendezvous, peer, Packet(revoke), timeout).as<Revoked>().messages;
}

}  // namespace ipcrc
