// The part of a sleep or a wake that involves other processes. docs/shared_sleep.md explains it.
#pragma once

#include "ipc/residence/residences.h"
#include "sleep/shared_backups.h"

namespace ipcrc {

// Ctrl-C has ended a wait for a peer. The caller runs the signal handlers, and may then try again.
struct Interrupted : std::exception {};

// Sleep needs a descriptor for each. This gives the follower a moment to get those that are
// missing.
void gather_descriptors(Residences& residences, std::span<const Parting> partings);

// The host memory that saving these would take, if no other process has them awake.
size_t room_to_save(std::span<const Parting> partings);

// Sees to it that those of `asleep` that nobody has awake leave the device. It depends on no peer:
// one that does not do its part at once only keeps its memory for longer.
void leave_device(Residences& residences, SharedBackups& backups,
                  std::span<const ResidencePtr> asleep) noexcept;

// Makes all of `asleep` resident, unless the device has too little for them and for `also_needed`
// bytes. Throws PeerTimeoutError if a process that has stopped is in the way.
SharedBackups::Restored bring_back(Residences& residences, SharedBackups& backups,
                                   std::vector<ResidencePtr> asleep, size_t also_needed);

}  // namespace ipcrc
