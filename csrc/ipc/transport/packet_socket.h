// A socket whose datagrams are packets.
#pragma once

#include "ipc/wire/packets.h"
#include "os/socket.h"

namespace ipcrc {

class PacketSocket : public Socket {
 public:
  // How many packets a handler reads before it lets the other sockets have a turn.
  static constexpr int kPacketsInATurn = 64;
  static_assert(Packet::kLargest <= Datagram::kLargest && kExtentsInAPacket < Datagram::kMostFiles);

  PacketSocket() = default;
  PacketSocket(Socket socket) : Socket(std::move(socket)) {}

  Sent send(const Packet& packet) const { return send_datagram(packet.bytes(), packet.files); }

  // Nothing if no packet is waiting. A damaged packet is consumed, and throws BadMessage.
  std::optional<Packet> receive() const {
    std::optional<Datagram> datagram = receive_datagram();
    if (!datagram) return std::nullopt;
    return Packet(std::move(datagram->bytes), std::move(datagram->files));
  }
};

}  // namespace ipcrc
