#include "os/context_lock.h"

#include <dirent.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <charconv>
#include <cstddef>
#include <cstring>

namespace ipcrc {
namespace {

constexpr const char* kUvmDevice = "/dev/nvidia-uvm";

bool is_open_on(int fd, const struct stat& node) {
  // fstat() on a network file system writes the file's dirty pages and asks its server.
  struct statx known;
  if (::syscall(SYS_statx, fd, "", AT_EMPTY_PATH | AT_STATX_DONT_SYNC, STATX_INO, &known) == 0 &&
      known.stx_ino != node.st_ino) {
    return false;
  }
  struct stat status;
  return ::fstat(fd, &status) == 0 && status.st_dev == node.st_dev && status.st_ino == node.st_ino;
}

bool out_of_resources() {
  return errno == EMFILE || errno == ENFILE || errno == ENOMEM;
}

// Async-signal-safe. Returns false if it ran out of descriptors.
template <class Action>
bool for_each_cuda_file(Action action) {
  struct stat node;
  if (::stat(kUvmDevice, &node) != 0) return true;
  const Descriptor folder(::open("/proc/self/fd", O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (!folder) return !out_of_resources();
  alignas(dirent64) char entries[2048];
  while (true) {
    const long size = ::syscall(SYS_getdents64, folder.get(), entries, sizeof(entries));
    if (size <= 0) return true;
    for (long at = 0; at < size;) {
      decltype(dirent64::d_reclen) length;
      std::memcpy(&length, entries + at + offsetof(dirent64, d_reclen), sizeof(length));
      const char* name = entries + at + offsetof(dirent64, d_name);
      at += length;
      int fd = -1;
      std::from_chars(name, name + std::strlen(name), fd);
      // A probe's is read-only. Other processes have that too, so a lock on it would outlast us.
      if (is_open_on(fd, node) && (::fcntl(fd, F_GETFL) & O_ACCMODE) == O_RDWR) action(fd);
    }
  }
}

struct flock byte_named(uint64_t name, short type) {
  struct flock lock{};
  lock.l_type = type;
  lock.l_whence = SEEK_SET;
  lock.l_start = static_cast<off_t>(name >> 2);
  lock.l_len = 1;
  return lock;
}

}  // namespace

void leave_contexts_after_fork() noexcept {
  const int saved_errno = errno;
  // If anything fails the child keeps the files, and with them the lock.
  for_each_cuda_file([](int fd) {
    const Descriptor null(::open("/dev/null", O_RDWR | O_CLOEXEC));
    if (null) ::dup3(null.get(), fd, O_CLOEXEC);
  });
  errno = saved_errno;
}

bool lock_contexts(uint64_t name) noexcept {
  return for_each_cuda_file([name](int fd) {
    struct flock lock = byte_named(name, F_RDLCK);
    ::fcntl(fd, F_OFD_SETLK, &lock);
  });
}

Descriptor ContextProbe::open_device() {
  Descriptor device(::open(kUvmDevice, O_RDONLY | O_CLOEXEC));
  if (!device && out_of_resources()) throw_errno("open the GPU's device");
  return device;
}

ContextProbe::ContextProbe(Descriptor device, uint64_t name)
    : has_device_(static_cast<bool>(device)), name_(name) {
  struct stat ours;
  if (device && !(::stat(kUvmDevice, &ours) == 0 && is_open_on(device.get(), ours))) {
    device_ = std::move(device);
  }
}

bool ContextProbe::locked() const {
  if (!has_device_) return false;
  const Descriptor ours(device_ ? -1 : ::open(kUvmDevice, O_RDONLY | O_CLOEXEC));
  // A process that may not open the device has no memory there to protect.
  if (!device_ && !ours) return out_of_resources();
  struct flock lock = byte_named(name_, F_WRLCK);
  return ::fcntl(device_ ? device_.get() : ours.get(), F_OFD_GETLK, &lock) == 0 &&
         lock.l_type != F_UNLCK && lock.l_len == 1;
}

}  // namespace ipcrc
