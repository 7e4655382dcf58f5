// What a connection has to tell its peer, and has found no room for in the socket. Not thread-safe.
//
// Notices of one kind merge, so a peer that does not read costs one entry for each of its forwards
// that was opened here, and nothing more.
#pragma once

#include <map>

#include "ipc/transport/packet_socket.h"

namespace ipcrc {

class Notices {
 public:
  void add(Doorbell) { doorbell_ = true; }
  void add(Forgot forgot) { forgot_ += forgot.count; }
  void add(const SpentOrphan& notice) {
    const auto [entry, is_new] = spends_.try_emplace(notice.spend.credit, notice);
    uint64_t& reads = entry->second.spend.reads;
    if (!is_new) reads += std::min(notice.spend.reads, Spend::kAll - reads);
  }

  bool empty() const { return !doorbell_ && forgot_ == 0 && spends_.empty(); }

  // Sends as many as fit. Those for a peer that has hung up count as sent.
  void send(const PacketSocket& socket) {
    const auto sent = [&](const auto& body) {
      return socket.send(Packet(body)) != Socket::Sent::kFull;
    };
    if (doorbell_ && sent(Doorbell{})) doorbell_ = false;
    if (forgot_ > 0 && sent(Forgot{forgot_})) forgot_ = 0;
    while (!spends_.empty() && sent(spends_.begin()->second)) spends_.erase(spends_.begin());
  }

 private:
  bool doorbell_ = false;
  uint64_t forgot_ = 0;
  std::map<CreditId, SpentOrphan> spends_;
};

}  // namespace ipcrc
