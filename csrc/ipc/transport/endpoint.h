// What a process's connections and its server have in common.
#pragma once

#include "ipc/transport/rendezvous.h"
#include "os/event_loop.h"
#include "os/shared_memory.h"

namespace ipcrc {

struct Endpoint {
  static constexpr size_t kChannelTableBytes = kMiB;

  explicit Endpoint(std::string folder) : rendezvous(std::move(folder)) {}

  const Peer self = Peer::random();
  const Rendezvous rendezvous;
  // Memory that every welcomed peer can write. Windows keep their channels in it.
  const Descriptor channel_table = create_memory_file("ipcrc-channels", kChannelTableBytes);
  EventLoop loop;
};

}  // namespace ipcrc
