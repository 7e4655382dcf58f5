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

  // The same for a publication, whose sockets all its members have. So its name lasts exactly as
  // long as any of them does.

  // Empty if the name is taken.
  std::vector<Socket> listen(const NameKey& key) const;
  // Removes its file, if nobody listens there any more.
  void sweep(const NameKey& key) const noexcept;
  PacketSocket connect_by_key(const NameKey& key) const;
  std::set<NameKey> keys() const;

 private:
  // Empty if `file` is there already.
  Socket listen_in_folder(const std::string& file, bool for_others) const;
  PacketSocket connect(const std::string& abstract, const std::string& file,
                       const Peer& peer) const;
  std::vector<std::string> all_sockets() const;

  const std::string folder_;
};

}  // namespace ipcrc
