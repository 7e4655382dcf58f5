// An extent that can be handed over to a peer. Its descriptor is made only if it is wanted.
#pragma once

#include <functional>

#include "ipc/residence/residence.h"
#include "ipc/wire/packets.h"

namespace ipcrc {

struct ExportableExtent {
  ExtentRecord record;
  // Null for one that is in no residence table, and so never sleeps while it is shared.
  ResidencePtr residence;
  std::function<Residence::Handover()> hand_over;
};

}  // namespace ipcrc
