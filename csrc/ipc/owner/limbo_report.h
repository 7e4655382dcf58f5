// Says who keeps blocks in limbo, for the out-of-memory error.
#pragma once

#include "ipc/owner/owner.h"

namespace ipcrc {

// Empty if none of `blocks` is in limbo on that device.
std::string describe_limbo_of(const std::vector<SharedBlock>& blocks, const Driver& driver);

}  // namespace ipcrc
