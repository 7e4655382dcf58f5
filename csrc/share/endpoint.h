// What a process's links and its server have in common.
#pragma once

#include "share/rendezvous.h"
#include "share/service.h"

namespace ipcrc {

struct Endpoint {
  explicit Endpoint(std::string folder) : rendezvous(std::move(folder)) {}

  const Peer self = Peer::random();
  const Rendezvous rendezvous;
  Service service;
};

}  // namespace ipcrc
