// Finds a publication by its name, through any process that has it open.
#pragma once

#include "ipc/publication/file.h"
#include "ipc/transport/rendezvous.h"

namespace ipcrc {

struct FoundPublication {
  // The process that has answered.
  Peer member;
  std::unique_ptr<PublicationFile> file;
  // While these are open, the name stays taken.
  std::vector<Socket> sockets;
};

// Nothing if the name is free. Throws PeerTimeoutError if no member answers within `patience`.
std::optional<FoundPublication> look_up(const Rendezvous& rendezvous, const NameKey& key,
                                        Duration patience);

// Returns the name's sockets. With `replace`, whatever has the name loses it, and stays open for
// its members. Otherwise that is an error.
std::vector<Socket> take_name(const Rendezvous& rendezvous, const NameKey& key, bool replace);

}  // namespace ipcrc
