// One peer as this process knows it: the connection to it, and its extents that are mapped here.
// Thread-safe.
#pragma once

#include "ipc/holder/imports.h"
#include "ipc/residence/residences.h"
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

// Where fetched extents go.
struct FetchTarget {
  ImportCache& cache;
  Driver& driver;
  // Null for mappings that never sleep, and whose owner keeps them awake.
  Residences* residences;
  DescriptorBudget budget = DescriptorBudget::kOptional;
  // The device whose kernels will use them, if that is not `driver`.
  Driver* user = nullptr;
};

// Maps the extents of a block that the cache lacks, with descriptors from `source`: the owner, or a
// forwarder if it is gone. The source also checks that the block still lives.
ImportList fetch(const FetchTarget& target, Connection& source, Fetch request, Time deadline);

}  // namespace ipcrc
