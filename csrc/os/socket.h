// Unix sockets that carry whole datagrams, with descriptors. No call here blocks.
#pragma once

#include <sys/socket.h>

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "os/descriptor.h"

namespace ipcrc {

class Socket {
 public:
  enum class Sent { kYes, kFull, kClosed };

  struct Datagram {
    static constexpr size_t kLargest = 32 * 1024;
    static constexpr size_t kMostFiles = 33;

    std::string bytes;
    std::vector<Descriptor> files;
  };

  Socket() = default;
  explicit Socket(Descriptor file) : file_(std::move(file)) {}
  // An address is a path, or an abstract name after a zero byte. It has at most this many bytes.
  static constexpr size_t kLongestAddress = 107;
  static Socket listen(std::string_view address);
  // Empty if that fails, and `error` then has the errno.
  static Socket connect(std::string_view address, int& error);
  // Empty if nobody is waiting.
  Socket accept() const;

  // `files` has at most Datagram::kMostFiles.
  Sent send_datagram(std::string_view bytes, std::span<const Descriptor> files) const;
  // Nothing if no datagram is waiting. One that is over Datagram::kLargest is cut short.
  std::optional<Datagram> receive_datagram() const;
  // Whether the other side has closed. What it sent before can still be received.
  bool hung_up() const;

  // The other side's ids, in our namespaces. Older gVisor returns the caller's own instead.
  ucred credentials() const;
  // The other side's pid, for a ProcessWatch. 0 if it is not visible here, or equals ours.
  pid_t other_pid() const;

  int fd() const { return file_.get(); }
  explicit operator bool() const { return static_cast<bool>(file_); }

 private:
  static Socket open();

  Descriptor file_;
};

}  // namespace ipcrc
