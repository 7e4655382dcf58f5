// Which user is on the other side of a socket.
//
// SO_PEERCRED can't always say. In a user namespace Linux gives one id, usually 65534, for every
// user that is not mapped, and older gVisor answers with the asker's own credentials. The owner of
// a new file is true on both. So a client's first packet carries a proof: a sealed memory file that
// it has made, and that names the server, so that nobody can use it again elsewhere.
#pragma once

#include <sys/types.h>

#include <span>

#include "ipc/wire/message.h"

namespace ipcrc {

Descriptor make_proof(const Peer& server);

// Throws unless `proof` was made for `self`, by this user or by one of `allowed_uids`.
void check_proof(const Descriptor& proof, const Peer& self, std::span<const uid_t> allowed_uids);

// Throws if the id alone rules its user out.
void check_uid(uid_t uid, const Peer& self, std::span<const uid_t> allowed_uids);

}  // namespace ipcrc
