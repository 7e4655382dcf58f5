// Asks running processes about their sharing, from outside. It registers with none of them.
#pragma once

#include "ipc/transport/rendezvous.h"

namespace ipcrc {

struct Surveyed {
  uint64_t name;
  // In our PID namespace, or 0 if it can't be seen from here.
  pid_t pid = 0;
  std::optional<Report> report = {};
  // Why there is no report.
  std::string fault = {};
};

// Every process that listens. All of them together have `timeout` to answer.
std::vector<Surveyed> survey(const Rendezvous& rendezvous, Duration timeout);

// Sends one of the requests that need no Hello, and returns the answer.
Packet ask_once(const Rendezvous& rendezvous, const Peer& peer, Packet request, Duration timeout);
// The next packet. Throws PeerGone or Timeout.
Packet await_answer(const PacketSocket& socket, const Peer& peer, Time deadline);

// Has a process give up its old unopened messages. Returns how many there were.
uint64_t revoke_in(const Rendezvous& rendezvous, const Peer& peer, Duration older_than,
                   Duration timeout);

}  // namespace ipcrc
