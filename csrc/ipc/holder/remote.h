// One peer as this process knows it: the connection to it, and its extents that are mapped here.
// Thread-safe.
#pragma once

#include "ipc/holder/imports.h"
#include "ipc/transport/connection.h"

namespace ipcrc {

class Remote {
 public:
  Remote(Endpoint& endpoint, const Peer& peer);

  const Peer& peer() const { return peer_; }
  Connection& connection() const { return *connection_; }
  ImportCache& cache() const { return *cache_; }

 private:
  const Peer peer_;
  // Shared with the connection's handler, which may outlive this.
  const std::shared_ptr<ImportCache> cache_ = std::make_shared<ImportCache>();
  const std::shared_ptr<Connection> connection_;
};

// Maps the extents of a block that `cache` lacks, with descriptors from `source`: the owner, or a
// forwarder if it is gone. The source also checks that the block still lives.
ImportList fetch(ImportCache& cache, Connection& source, Driver& driver, Fetch request,
                 Time deadline);

}  // namespace ipcrc
