// Unix sockets that carry whole packets and descriptors. No call here blocks.
#pragma once

#include <sys/socket.h>

#include <optional>

#include "ipc/wire/packets.h"

namespace ipcrc {

class Socket {
 public:
  enum class Sent { kYes, kFull, kClosed };

  // How many a handler reads before it lets the other sockets have a turn.
  static constexpr int kPacketsInATurn = 64;

  Socket() = default;
  // An address is a path, or an abstract name after a zero byte. It has at most this many bytes.
  static constexpr size_t kLongestAddress = 107;
  static Socket listen(std::string_view address);
  // Empty if that fails, and `error` then has the errno.
  static Socket connect(std::string_view address, int& error);
  // Empty if nobody is waiting.
  Socket accept() const;

  Sent send(const Packet& packet) const;
  // Nothing if no packet is waiting. Throws BadMessage for a damaged one, which is used up.
  std::optional<Packet> receive() const;
  // Whether the other side has closed. What it sent before can still be received.
  bool hung_up() const;

  // Who is on the other side, in our namespaces. Older gVisor names the asker instead.
  ucred credentials() const;
  // For watching that process. 0 if it can't be seen from here, or if we seem to be it.
  pid_t other_pid() const;

  int fd() const { return file_.get(); }
  explicit operator bool() const { return static_cast<bool>(file_); }

 private:
  explicit Socket(Descriptor file) : file_(std::move(file)) {}
  static Socket open();

  Descriptor file_;
};

}  // namespace ipcrc
