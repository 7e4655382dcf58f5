// How processes find each other's sockets. Thread-safe.
//
// Each listens under an abstract name, which leaves no file behind. Such names end at the network
// namespace, so with a folder each also listens on a file there.
#pragma once

#include <set>

#include "ipc/transport/packet_socket.h"

namespace ipcrc {

class Rendezvous {
 public:
  // `folder` may be empty.
  explicit Rendezvous(std::string folder) : folder_(std::move(folder)) {}

  // The file is open to other users only if `for_others`.
  std::vector<Socket> listen(uint64_t name, bool for_others) const;
  // Removes the file of `name`, and those of processes that were killed.
  void leave(uint64_t name) const noexcept;
  // Empty if nobody listens under the peer's name.
  PacketSocket connect(const Peer& peer) const;

  // All that seem to be listening.
  std::set<uint64_t> names() const;
  void sweep() const;

 private:
  Socket listen_in_folder(uint64_t name, bool for_others) const;

  const std::string folder_;
};

}  // namespace ipcrc
