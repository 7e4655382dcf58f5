#include "runtime/host_data.h"

#include <fcntl.h>
#include <poll.h>
#include <unistd.h>

#include "heap/heap.h"
#include "os/background_thread.h"
#include "os/fork.h"

namespace ipcrc {

// A forked child, with all that it forks in turn.
struct Heir {
  // Counts this process's forks from 1.
  uint64_t fork;
  // The read end of a pipe, which hangs up once the heir has ended, has called exec, or has dropped
  // all that it inherited. Empty if no pipe could be made, and the heir then counts for ever.
  Descriptor pipe;
  ExtentId newest_extent = Extent::newest_id();
  // What has been dropped here since the fork.
  std::vector<std::shared_ptr<HostData>> kept = {};

  bool wait_until_gone(int milliseconds) const {
    pollfd watched{pipe.get(), 0, 0};
    return ::poll(&watched, 1, milliseconds) > 0;
  }
};

// The host storages that one process has made. Never destroyed. The counts are relaxed: a storage
// that is made or dropped during a fork belongs to a thread that the child does not have.
struct HostStorages {
  void forget_gone_heirs() {
    std::erase_if(heirs,
                  [](const auto& heir) { return heir->kept.empty() && heir->wait_until_gone(0); });
  }

  std::atomic<size_t> live = 0;
  std::atomic<uint64_t> forks = 0;
  // Held across a fork.
  LeafMutex mutex;
  std::vector<std::shared_ptr<Heir>> heirs;
  // In an heir, the write end of its pipe. It is no Descriptor, since further forks must keep it.
  int heirs_end = -1;
};

namespace {

PerProcess<HostStorages> own_storages;
thread_local HostStorages* storages_in_fork = nullptr;

void add_heir() noexcept {
  HostStorages* storages = own_storages.get();
  if (storages == nullptr || storages->live.load(std::memory_order_relaxed) == 0) return;
  storages->mutex.lock();
  storages_in_fork = storages;
  storages->forget_gone_heirs();
  int ends[2] = {-1, -1};
  if (::pipe2(ends, O_CLOEXEC) != 0) ends[0] = ends[1] = -1;
  const uint64_t fork = storages->forks.fetch_add(1, std::memory_order_relaxed) + 1;
  storages->heirs.push_back(std::make_shared<Heir>(Heir{fork, Descriptor(ends[0])}));
  storages->heirs_end = ends[1];
}

void go_on_as_parent() noexcept {
  HostStorages* storages = std::exchange(storages_in_fork, nullptr);
  if (storages == nullptr) return;
  ::close(std::exchange(storages->heirs_end, -1));
  storages->mutex.unlock();
}

void go_on_as_heir() noexcept {
  if (HostStorages* storages = std::exchange(storages_in_fork, nullptr)) storages->mutex.unlock();
  own_storages.forget();
}

constexpr ForkHandlers kKeepingForHeirs{&add_heir, &go_on_as_parent, &go_on_as_heir};

HostStorages& host_storages() {
  return own_storages.get_or([] {
    on_fork(ForkStage::kHeirs, kKeepingForHeirs);
    return std::make_unique<HostStorages>();
  });
}

}  // namespace

struct HostData {
  ~HostData() {
    try {
      if (block != 0) Heap::free(block);
    } catch (...) {
      // The block is never reused, which is safe.
    }
  }

  // One of these two.
  Address block = 0;
  std::unique_ptr<HoldRef> ref;
  HostStorages& maker = host_storages();
  const uint64_t forks_before = maker.forks.load(std::memory_order_relaxed);
};

namespace {

void release_when_gone(HostStorages& storages, const std::shared_ptr<Heir>& heir) {
  while (!heir->wait_until_gone(-1)) {
  }
  std::unique_lock lock(storages.mutex);
  std::erase(storages.heirs, heir);
  const auto released = std::move(heir->kept);
  lock.unlock();
}

void keep_for_heirs(const std::shared_ptr<HostData>& data) {
  HostStorages& storages = data->maker;
  std::lock_guard lock(storages.mutex);
  storages.forget_gone_heirs();
  for (const std::shared_ptr<Heir>& heir : storages.heirs) {
    if (heir->fork <= data->forks_before) continue;
    heir->kept.push_back(data);
    if (heir->kept.size() > 1) continue;
    start_background_thread("ipcrc-heir", [&storages, heir] {
      release_when_gone(storages, heir);
    }).detach();
  }
}

HostData* counted(HostData* data) {
  data->maker.live.fetch_add(1, std::memory_order_relaxed);
  return data;
}

}  // namespace

HostData* make_host_data(Address block) {
  return counted(new HostData{block, nullptr});
}

HostData* make_host_data(std::unique_ptr<HoldRef> ref) {
  return counted(new HostData{0, std::move(ref)});
}

bool is_inherited(const HostData& data) {
  return &data.maker != own_storages.get();
}

ExtentId newest_extent_of_heirs() {
  HostStorages* storages = own_storages.get();
  if (storages == nullptr) return 0;
  std::lock_guard lock(storages->mutex);
  storages->forget_gone_heirs();
  return storages->heirs.empty() ? 0 : storages->heirs.back()->newest_extent;
}

void drop_host_data(HostData* data) noexcept {
  HostStorages& maker = data->maker;
  const bool last = maker.live.fetch_sub(1, std::memory_order_relaxed) == 1;
  if (is_inherited(*data)) {
    // The memory is the parent's to release.
    if (last) ::close(std::exchange(maker.heirs_end, -1));
  } else if (data->forks_before == maker.forks.load(std::memory_order_relaxed)) {
    delete data;
  } else {
    try {
      // On a failure this pointer is leaked, so that the memory is never reused.
      auto* shared = new std::shared_ptr<HostData>(data);
      keep_for_heirs(*shared);
      delete shared;
    } catch (...) {
    }
  }
}

}  // namespace ipcrc
