// The residences of this process's own extents, from when a peer first fetches one, or it first
// sleeps with a shared block, until it is released. Not thread-safe: the Owner's lock guards it.
#pragma once

#include <unordered_map>

#include "ipc/residence/exportable.h"
#include "ipc/residence/residences.h"

namespace ipcrc {

class Exports {
 public:
  struct Export {
    // Null if it could not be listed. It then never will be, since a peer may have it already.
    ResidencePtr residence;
    const Region* region;
  };

  explicit Exports(Residences& residences) : residences_(residences) {}

  // The extents under a shared block. It adds those that are new.
  std::vector<ExportableExtent> under(Range block);
  ResidencePtr find(ExtentId id) const;
  void remove(ExtentId id) { by_id_.erase(id); }
  const std::unordered_map<ExtentId, Export>& all() const { return by_id_; }

 private:
  Residences& residences_;
  std::unordered_map<ExtentId, Export> by_id_;
};

}  // namespace ipcrc
