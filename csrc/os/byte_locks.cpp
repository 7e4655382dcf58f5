#include "os/byte_locks.h"

#include <fcntl.h>

#include <cerrno>

#include "os/step.h"

namespace ipcrc {
namespace {

struct flock lock_on(Range bytes, short type) {
  struct flock lock{};
  lock.l_type = type;
  lock.l_whence = SEEK_SET;
  lock.l_start = static_cast<off_t>(bytes.start);
  lock.l_len = static_cast<off_t>(bytes.size);
  return lock;
}

}  // namespace

Descriptor reopen(const Descriptor& file) {
  const std::string path = "/proc/self/fd/" + std::to_string(file.get());
  return Descriptor(::open(path.c_str(), O_RDWR | O_CLOEXEC));
}

Descriptor make_own(Descriptor received) {
  Descriptor own = reopen(received);
  return own ? std::move(own) : std::move(received);
}

// To the kernel a length of 0 means all the rest of the file, so each call checks for it.

bool ByteLocks::try_lock(Range bytes, Mode mode) const {
  step();
  struct flock lock = lock_on(bytes, mode == Mode::kShared ? F_RDLCK : F_WRLCK);
  if (bytes.size == 0 || ::fcntl(file_.get(), F_OFD_SETLK, &lock) == 0) return true;
  if (errno != EAGAIN && errno != EACCES) throw_errno("lock a memory file");
  return false;
}

bool ByteLocks::lock_unless_interrupted(Range bytes, Mode mode) const {
  struct flock lock = lock_on(bytes, mode == Mode::kShared ? F_RDLCK : F_WRLCK);
  if (bytes.size == 0 || ::fcntl(file_.get(), F_OFD_SETLKW, &lock) == 0) return true;
  if (errno != EINTR) throw_errno("lock a file");
  return false;
}

void ByteLocks::unlock(Range bytes) const noexcept {
  step();
  struct flock lock = lock_on(bytes, F_UNLCK);
  if (bytes.size > 0) ::fcntl(file_.get(), F_OFD_SETLK, &lock);
}

std::optional<ByteLocks::Lock> ByteLocks::find_other(Range bytes) const {
  if (bytes.size == 0) return std::nullopt;
  struct flock lock = lock_on(bytes, F_WRLCK);
  checked(::fcntl(file_.get(), F_OFD_GETLK, &lock), "read the locks of a memory file");
  if (lock.l_type == F_UNLCK) return std::nullopt;
  const Range whole{static_cast<Address>(lock.l_start),
                    lock.l_len > 0 ? static_cast<size_t>(lock.l_len) : size_t{INT64_MAX}};
  return Lock{overlap(whole, bytes), lock.l_type == F_RDLCK ? Mode::kShared : Mode::kExclusive};
}

Range ByteLocks::hull_of_others(Range bytes) const {
  std::optional<Lock> found = find_other(bytes);
  if (!found) return {};
  Range all = found->bytes;
  while ((found = find_other({bytes.start, all.start - bytes.start})))
    all = hull(all, found->bytes);
  while ((found = find_other({all.end(), bytes.end() - all.end()}))) all = hull(all, found->bytes);
  return all;
}

}  // namespace ipcrc
