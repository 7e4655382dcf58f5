#include "os/descriptor.h"

#include <fcntl.h>
#include <sys/resource.h>
#include <unistd.h>

#include <atomic>
#include <bit>
#include <cerrno>
#include <cstdint>
#include <string>
#include <system_error>

namespace ipcrc {
namespace {

// One bit for each descriptor that we own, up to the kernel's default fs.nr_open. It takes no
// lock, so a fork can't catch it half changed. Relaxed: fork() itself orders the child's reads.
constexpr int kTrackedDescriptors = 1 << 20;
std::atomic<uint64_t> owned_descriptors[kTrackedDescriptors / 64];

constexpr uint64_t descriptor_bit(int fd) {
  return uint64_t{1} << (fd % 64);
}

}  // namespace

Descriptor::Descriptor(int fd) : fd_(fd) {
  if (fd >= 0 && fd < kTrackedDescriptors) {
    owned_descriptors[fd / 64].fetch_or(descriptor_bit(fd), std::memory_order_relaxed);
  }
}

Descriptor::~Descriptor() {
  if (fd_ < 0) return;
  if (fd_ < kTrackedDescriptors) {
    owned_descriptors[fd_ / 64].fetch_and(~descriptor_bit(fd_), std::memory_order_relaxed);
  }
  ::close(fd_);
}

Descriptor Descriptor::duplicate(int fd) {
  return Descriptor(checked(::fcntl(fd, F_DUPFD_CLOEXEC, 0), "duplicate a descriptor"));
}

void Descriptor::close_all_after_fork() noexcept {
  for (int word = 0; word < kTrackedDescriptors / 64; ++word) {
    uint64_t bits = owned_descriptors[word].load(std::memory_order_relaxed);
    if (bits != 0) owned_descriptors[word].store(0, std::memory_order_relaxed);
    for (; bits != 0; bits &= bits - 1) ::close(word * 64 + std::countr_zero(bits));
  }
}

size_t descriptor_limit() {
  rlimit limit{};
  ::getrlimit(RLIMIT_NOFILE, &limit);
  return limit.rlim_cur;
}

void throw_errno(const char* action) {
  const int code = errno;
  std::string text = std::string("torch_ipcrc could not ") + action;
  if (code == EMFILE) text += " (raise `ulimit -n`, or close some files)";
  throw std::system_error(code, std::generic_category(), text);
}

}  // namespace ipcrc
