// Opens publications: a new one, or one that was found by its name, which may have to be woken.
#pragma once

#include "ipc/publication/lookup.h"
#include "ipc/publication/publication.h"
#include "ipc/wire/ticket.h"
#include "runtime/runtime.h"

namespace ipcrc {

// Its messages are for every member to send, any number of times. They spend no reads.
Ticket published_ticket(std::string_view bytes, const Peer& member);

// `ticket` has just been made by this process, and keeps its reads.
std::shared_ptr<Publication> publish(Runtime& runtime, std::string_view name, const NameKey& key,
                                     std::string_view ticket, bool replace, Duration timeout);

// `messages` are from published_ticket(). Unless it is only kept, its blocks are awake afterwards,
// and belong to the opening's region.
std::shared_ptr<Publication> attach(Runtime& runtime, const NameKey& key, FoundPublication found,
                                    std::span<const Message> messages, Opening opening,
                                    Duration timeout);

}  // namespace ipcrc
