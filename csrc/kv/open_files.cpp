#include "kv/open_files.h"

#include <fcntl.h>
#include <sys/resource.h>
#include <unistd.h>

#include <exception>
#include <thread>

#include "kv/file_error.h"
#include "kv/limits.h"
#include "os/fork.h"
#include "os/units.h"

namespace ipcrc::kv {
namespace {

// Only a child's one thread writes it.
size_t forks = 0;

}  // namespace

size_t fork_count() {
  return forks;
}

OpenFiles& OpenFiles::of_this_process() {
  // Never destroyed, since daemon threads may use a table while the process exits.
  static OpenFiles* const files = [] {
    static constexpr ForkHandlers handlers{
        .before =
            []() noexcept {
              OpenFiles& files = of_this_process();
              files.mutex_.lock();
              while (files.opening_.load(std::memory_order_acquire) > 0) std::this_thread::yield();
            },
        .in_parent = []() noexcept { of_this_process().mutex_.unlock(); },
        .in_child =
            []() noexcept {
              OpenFiles& files = of_this_process();
              // A copy of a lock file's descriptor would keep the parent's locks after its death.
              Descriptor::close_all_after_fork();
              for (const Entry& shard : files.shards_) {
                if (shard.environment) shard.environment->close_after_fork();
              }
              std::construct_at(&files.shards_);
              files.idle_ = 0;
              ++forks;
              files.mutex_.unlock();
            },
    };
    on_fork(ForkStage::kTables, handlers);
    return new OpenFiles;
  }();
  return *files;
}

template <class Enough>
void OpenFiles::close_oldest_until(Enough enough) {
  for (auto next = shards_.begin(); next != shards_.end() && !enough();) {
    next = next->environment.use_count() == 1 ? shards_.erase(next) : std::next(next);
  }
}

template <class Open>
auto OpenFiles::making_room(Open open) {
  try {
    return open();
  } catch (const FileError& error) {
    if (!error.is_shortage()) throw;
  }
  {
    std::lock_guard lock(mutex_);
    close_oldest_until([] { return false; });
  }
  return open();
}

std::shared_ptr<Environment> OpenFiles::open_shard(const std::string& path, size_t length,
                                                   int overflows, Access access) {
  // Room costs only addresses, which are plenty unless they are limited.
  const size_t room =
      address_limit() == SIZE_MAX ? std::max(length, 256 * kMiB) : 4 * kMiB + length / 8;
  const size_t map_size = round_up(length + (room << overflows), kMiB);
  return making_room([&] { return open_once(path, map_size, access); });
}

// LMDB's open can take a millisecond, so the mutex is not held for it.
std::shared_ptr<Environment> OpenFiles::open_once(const std::string& path, size_t map_size,
                                                  Access access) {
  std::unique_lock lock(mutex_);
  close_oldest_until([&] { return has_room_for(map_size); });
  const auto entry = shards_.insert(shards_.end(), {map_size});
  opening_.fetch_add(1, std::memory_order_relaxed);
  lock.unlock();

  std::shared_ptr<Environment> environment;
  std::exception_ptr error;
  try {
    environment = std::make_shared<Environment>(path, map_size, access);
  } catch (...) {
    error = std::current_exception();
  }
  opening_.fetch_sub(1, std::memory_order_release);

  lock.lock();
  if (!error) return entry->environment = environment;
  shards_.erase(entry);
  std::rethrow_exception(error);
}

void OpenFiles::close(const std::shared_ptr<Environment>& environment) noexcept {
  std::lock_guard lock(mutex_);
  shards_.remove_if([&](const Entry& shard) { return shard.environment == environment; });
}

Descriptor OpenFiles::open_file(const std::string& path, Access access) {
  return making_room([&] {
    std::lock_guard lock(mutex_);
    const int file =
        ::open(path.c_str(), (access == Access::kRead ? O_RDONLY : O_RDWR) | O_CLOEXEC);
    if (file < 0) throw FileError{errno, path};
    return Descriptor(file);
  });
}

bool OpenFiles::try_add_idle(size_t most) noexcept {
  if (idle_.fetch_add(1, std::memory_order_relaxed) < most) return true;
  drop_idle();
  return false;
}

// One more shard must leave half of the descriptors, and of the free addresses, for other uses.
bool OpenFiles::has_room_for(size_t map_size) const {
  if (2 * (shards_.size() + 1) > descriptor_limit() / 2) return false;
  const size_t limit = address_limit();
  if (limit == SIZE_MAX) return true;
  size_t ours = map_size;
  for (const Entry& shard : shards_) ours += shard.map_size;
  return ours + map_size + addresses_in_use() <= limit;
}

}  // namespace ipcrc::kv
