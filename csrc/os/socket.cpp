#include "os/socket.h"

#include <poll.h>
#include <sys/un.h>
#include <unistd.h>

#include <cerrno>
#include <cstddef>
#include <cstring>

#include "os/step.h"

namespace ipcrc {
namespace {

struct SocketName {
  explicit SocketName(std::string_view text)
      : size(offsetof(sockaddr_un, sun_path) +
             text.copy(address.sun_path, Socket::kLongestAddress)) {}
  const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&address); }

  sockaddr_un address{AF_UNIX, {}};
  socklen_t size;
};

// One buffer of bytes, and room for as many descriptors as a datagram can carry.
struct Frame {
  Frame(void* bytes, size_t size) : data{bytes, size} {
    header.msg_iov = &data;
    header.msg_iovlen = 1;
    header.msg_control = control;
    header.msg_controllen = sizeof(control);
  }

  iovec data;
  msghdr header{};
  alignas(cmsghdr) char control[CMSG_SPACE(Socket::Datagram::kMostFiles * sizeof(int))] = {};
};

}  // namespace

Socket Socket::open() {
  const int fd = ::socket(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
  return Socket(Descriptor(checked(fd, "open a socket")));
}

Socket Socket::listen(std::string_view address) {
  Socket socket = open();
  const SocketName name(address);
  checked(::bind(socket.fd(), name.get(), name.size), "name its socket");
  checked(::listen(socket.fd(), SOMAXCONN), "listen on its socket");
  return socket;
}

Socket Socket::connect(std::string_view address, int& error) {
  step();
  Socket socket = open();
  const SocketName name(address);
  error = ::connect(socket.fd(), name.get(), name.size) == 0 ? 0 : errno;
  return error == 0 ? std::move(socket) : Socket();
}

Socket Socket::accept() const {
  step();
  const int accepted = ::accept4(fd(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC);
  if (accepted < 0 && (errno == EAGAIN || errno == ECONNABORTED)) return {};
  return Socket(Descriptor(checked(accepted, "accept a peer")));
}

Socket::Sent Socket::send_datagram(std::string_view bytes,
                                   std::span<const Descriptor> files) const {
  step();
  Frame frame(const_cast<char*>(bytes.data()), bytes.size());
  const size_t count = files.size();
  cmsghdr* rights = CMSG_FIRSTHDR(&frame.header);
  rights->cmsg_level = SOL_SOCKET;
  rights->cmsg_type = SCM_RIGHTS;
  rights->cmsg_len = CMSG_LEN(count * sizeof(int));
  for (size_t i = 0; i < count; ++i) {
    const int file = files[i].get();
    std::memcpy(CMSG_DATA(rights) + i * sizeof(int), &file, sizeof(int));
  }
  frame.header.msg_controllen = count == 0 ? 0 : CMSG_SPACE(count * sizeof(int));

  if (::sendmsg(fd(), &frame.header, MSG_NOSIGNAL) >= 0) return Sent::kYes;
  if (errno == EPIPE || errno == ECONNRESET || errno == ENOTCONN) return Sent::kClosed;
  // ETOOMANYREFS means too many descriptors in flight, which passes as peers read theirs.
  if (errno == EAGAIN || errno == ENOBUFS || errno == ETOOMANYREFS) return Sent::kFull;
  throw_errno("write to a peer");
}

std::optional<Socket::Datagram> Socket::receive_datagram() const {
  step();
  char bytes[Datagram::kLargest];
  Frame frame(bytes, sizeof(bytes));
  ssize_t size = ::recvmsg(fd(), &frame.header, MSG_CMSG_CLOEXEC);
  // A peer that closes with datagrams unread causes ECONNRESET once, ahead of what it had sent.
  if (size < 0 && errno == ECONNRESET) size = ::recvmsg(fd(), &frame.header, MSG_CMSG_CLOEXEC);
  if (size < 0 && (errno == EAGAIN || errno == ECONNRESET)) return std::nullopt;
  if (size < 0) throw_errno("read from a peer");

  std::vector<Descriptor> files;
  const cmsghdr* rights = CMSG_FIRSTHDR(&frame.header);
  if (rights != nullptr && rights->cmsg_level == SOL_SOCKET && rights->cmsg_type == SCM_RIGHTS) {
    for (size_t i = 0; CMSG_LEN((i + 1) * sizeof(int)) <= rights->cmsg_len; ++i) {
      int file = -1;
      std::memcpy(&file, CMSG_DATA(rights) + i * sizeof(int), sizeof(int));
      files.emplace_back(file);
    }
  }
  if (size == 0) return std::nullopt;
  return Datagram{std::string(bytes, size), std::move(files)};
}

bool Socket::hung_up() const {
  pollfd state{fd(), POLLRDHUP, 0};
  return ::poll(&state, 1, 0) > 0;
}

ucred Socket::credentials() const {
  ucred who{};
  socklen_t size = sizeof(who);
  checked(::getsockopt(fd(), SOL_SOCKET, SO_PEERCRED, &who, &size), "identify a peer");
  return who;
}

pid_t Socket::other_pid() const {
  const pid_t pid = credentials().pid;
  return pid == ::getpid() ? 0 : pid;
}

}  // namespace ipcrc
