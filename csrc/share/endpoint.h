// What a process's links and its server have in common.
#pragma once

#include "driver/shared_memory.h"
#include "share/rendezvous.h"
#include "share/service.h"

namespace ipcrc {

struct Endpoint {
  static constexpr size_t kBoardBytes = kMiB;

  explicit Endpoint(std::string folder) : rendezvous(std::move(folder)) {}

  const Peer self = Peer::random();
  const Rendezvous rendezvous;
  // Memory that every welcomed peer can write. Windows keep their signals in it.
  const Descriptor board = create_memory_file("ipcrc-board", kBoardBytes);
  Service service;
};

}  // namespace ipcrc
