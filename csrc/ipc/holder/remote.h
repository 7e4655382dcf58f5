// One peer as this process knows it: the link to it, and its extents that are mapped here.
// Thread-safe.
#pragma once

#include "ipc/holder/imports.h"
#include "ipc/transport/connection.h"

namespace ipcrc {

class Remote {
 public:
  Remote(Endpoint& endpoint, const Peer& peer);

  const Peer& peer() const { return peer_; }
  Connection& link() const { return *link_; }
  Imports& imports() const { return *imports_; }

 private:
  const Peer peer_;
  // Shared with the link's handler, which may outlive this.
  const std::shared_ptr<Imports> imports_ = std::make_shared<Imports>();
  const std::shared_ptr<Connection> link_;
};

// Maps the extents of a block that `imports` lacks, with descriptors from `source`: the owner, or a
// forwarder if it is gone. The source also checks that the block still lives.
ImportList fetch(Imports& imports, Connection& source, Driver& driver, Fetch request,
                 Time deadline);

}  // namespace ipcrc
