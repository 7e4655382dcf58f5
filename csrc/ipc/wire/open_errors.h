// Why an intact message did not open: the errors that name a block or a peer.
#pragma once

#include "ipc/wire/errors.h"
#include "ipc/wire/message.h"

namespace ipcrc {

ShareError stale_message(const BlockRef& block);
ShareError owner_gone(const BlockRef& block);
// What to say in place of `error`, which stopped the open of a message whose time limit has passed.
ShareError after_expiry(const ShareError& error, const Message& message);
ShareError no_reads_left();
ShareError asleep_here(const std::string& region);
ShareError own_block_asleep(const std::string& region);
ShareError asleep_everywhere(const std::string& region);
ShareError wake_timed_out(const std::string& region);
ShareError classic_owner_gone();
ShareError classic_needs_context();
ShareError classic_refused(const std::string& reason);
ShareError closed_publication();
ShareError peer_gone(const Peer& peer);
ShareError peer_silent(const Peer& peer);
ShareError another_user(const Peer& peer, unsigned asking_uid);
ShareError unmapped_user(const Peer& peer, unsigned seen_uid);

}  // namespace ipcrc
