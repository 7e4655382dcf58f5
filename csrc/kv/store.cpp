#include "kv/store.h"

#include <sys/stat.h>

#include <algorithm>
#include <cstdio>

#include "kv/open_files.h"
#include "kv/paging.h"

namespace ipcrc::kv {
namespace {

constexpr char kLockFile[] = "/table.lock";
// Idle opens of lock files, beyond each store's first, are bounded for the whole process. Further
// callers open theirs anew each time.
constexpr size_t kMostIdleLockFiles = 256, kDescriptorsPerIdleFile = 16;

// Returns the file's length.
size_t prepare_shard(const std::string& path, Access access) {
  // LMDB would take a missing or empty file for a new one.
  struct stat status;
  if (::stat(path.c_str(), &status) != 0) {
    throw errno == ENOENT ? FileError{0, path, "is missing"} : FileError{errno, path};
  }
  if (status.st_size == 0) throw FileError{0, path, "is empty"};
  // An overlay file system copies a file at its first open for writing, and an earlier map of it
  // never shows what is written. So even a reader opens it that way, if it may.
  const Descriptor file = OpenFiles::of_this_process().open_file(path, access);
  // LMDB's own read of its header would hold up all other opens, and read ahead.
  load_first_pages(file.get(), 2);
  return status.st_size;
}

}  // namespace

Store::Store(Folder folder)
    : folder_(std::move(folder)),
      forks_(fork_count()),
      most_idle_(std::min(kMostIdleLockFiles, descriptor_limit() / kDescriptorsPerIdleFile)),
      shards_(folder_.layout.shards) {
  idle_lock_files_.reserve(1 + most_idle_);
  // While it is open, no other file can get the number by which the folder is known.
  put_back(take_lock_file());
}

Store::~Store() {
  for (size_t n = 1; n < idle_lock_files_.size(); ++n) OpenFiles::of_this_process().drop_idle();
  for (Shard& shard : shards_) {
    if (const auto environment = shard.environment.lock()) {
      OpenFiles::of_this_process().close(environment);
    }
  }
}

bool Store::is_inherited() const {
  return forks_ != fork_count();
}

std::unique_ptr<ByteLocks> Store::take_lock_file() {
  if (std::lock_guard lock(mutex_); !idle_lock_files_.empty()) {
    auto idle = std::move(idle_lock_files_.back());
    idle_lock_files_.pop_back();
    if (!idle_lock_files_.empty()) OpenFiles::of_this_process().drop_idle();
    return idle;
  }
  check_in_place();
  return std::make_unique<ByteLocks>(
      OpenFiles::of_this_process().open_file(folder_.path + kLockFile, folder_.access));
}

void Store::put_back(std::unique_ptr<ByteLocks> lock_file) noexcept {
  std::lock_guard lock(mutex_);
  if (idle_lock_files_.empty() || OpenFiles::of_this_process().try_add_idle(most_idle_)) {
    idle_lock_files_.push_back(std::move(lock_file));
  }
}

// A shard is opened for reading until it is first written, since LMDB clears 2 MiB for a writer.
std::shared_ptr<Environment> Store::open(size_t shard, Access access, int overflows) {
  OpenFiles& files = OpenFiles::of_this_process();
  std::lock_guard lock(shards_[shard].mutex);
  if (auto environment = shards_[shard].environment.lock()) {
    if (access == Access::kRead || environment->access() == access) return environment;
    files.close(environment);
  }
  check_in_place();
  char name[40];
  std::snprintf(name, sizeof(name), "/shard-%04zu.mdb", shard);
  const std::string path = folder_.path + name;
  auto environment = files.open_shard(path, prepare_shard(path, folder_.access), overflows, access);
  shards_[shard].environment = environment;
  return environment;
}

void Store::close(size_t shard, const std::shared_ptr<Environment>& environment) {
  std::lock_guard lock(shards_[shard].mutex);
  // Another reader may have opened a newer one already.
  if (shards_[shard].environment.lock() == environment) shards_[shard].environment.reset();
  OpenFiles::of_this_process().close(environment);
}

void Store::check_in_place() const {
  struct stat status;
  if (::stat((folder_.path + kLockFile).c_str(), &status) != 0) {
    throw FileError{errno == ENOTDIR ? ENOENT : errno, folder_.path};
  }
  if (folder_.identity != std::pair<size_t, size_t>(status.st_dev, status.st_ino)) {
    throw FileError{ENOENT, folder_.path};
  }
}

}  // namespace ipcrc::kv
