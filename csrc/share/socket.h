// Unix sockets that carry whole packets and descriptors. No call here blocks.
// Their names are abstract, so they leave no file behind.
#pragma once

#include <sys/socket.h>

#include <optional>

#include "share/packets.h"

namespace ipcrc {

class Socket {
 public:
  enum class Sent { kYes, kFull, kClosed };

  Socket() = default;
  static Socket listen(const Peer& self);
  // Empty if nobody listens under that name.
  static Socket connect(const Peer& peer);
  // Empty if nobody is waiting.
  Socket accept() const;

  Sent send(const Packet& packet) const;
  // Nothing if no packet is waiting. Throws BadMessage for a damaged one, which is used up.
  std::optional<Packet> receive() const;
  // Whether the other side has closed. What it sent before can still be received.
  bool hung_up() const;

  // Who is on the other side, in our namespaces.
  ucred credentials() const;

  int fd() const { return file_.get(); }
  explicit operator bool() const { return static_cast<bool>(file_); }

 private:
  explicit Socket(Descriptor file) : file_(std::move(file)) {}
  static Socket open();

  Descriptor file_;
};

}  // namespace ipcrc
