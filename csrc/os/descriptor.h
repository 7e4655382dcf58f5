// File descriptors with one owner, which a forked child does not keep.
#pragma once

#include <cstddef>
#include <utility>

namespace ipcrc {

class Descriptor {
 public:
  Descriptor() = default;
  // Takes over `fd`. A negative one gives an empty descriptor.
  explicit Descriptor(int fd);
  Descriptor(Descriptor&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  Descriptor& operator=(Descriptor other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~Descriptor();

  static Descriptor duplicate(int fd);

  // Closes every descriptor that a forked child inherited, so that it keeps neither its parent's
  // sockets open nor its parent's extents alive. Their owners must never be destroyed afterwards.
  static void close_all_after_fork() noexcept;

  int get() const { return fd_; }
  explicit operator bool() const { return fd_ >= 0; }

 private:
  int fd_ = -1;
};

// What `ulimit -n` says.
size_t descriptor_limit();

// Throws std::system_error for errno, saying what could not be done.
[[noreturn]] void throw_errno(const char* action);

// Passes a system call's result through, and throws if it is negative.
inline int checked(int result, const char* action) {
  if (result < 0) throw_errno(action);
  return result;
}

}  // namespace ipcrc
