#include "memory/pinned_memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <system_error>

#include "os/background_thread.h"
#include "os/memory_left.h"

namespace ipcrc {
namespace {

// MADV_POPULATE_WRITE of Linux 5.14 and MADV_COLLAPSE of 6.1, which older headers lack.
constexpr int kPopulate = 23;
constexpr int kCollapse = 25;

constexpr size_t kLeastForAThread = 8 * kMiB;
constexpr size_t kMostFillingThreads = 6;

// Reading makes a page of shared memory as writing does, and keeps what it may have.
void touch_pages(Range range, size_t step) {
  for (Address page = range.start; page < range.end(); page += step) {
    [[maybe_unused]] const char first = *static_cast<volatile char*>(pointer_at(page));
  }
}

// Returns errno, or 0.
int fill(Range range) {
  // Most machines give shared memory no huge pages on a fault, and do on request. That needs one
  // small page in each. Whatever stays small only takes longer.
  const Range huge{range.start, range.size - range.size % kHugePage};
  touch_pages(huge, kHugePage);
  ::madvise(pointer_at(huge.start), huge.size, kCollapse);
  if (::madvise(pointer_at(range.start), range.size, kPopulate) == 0) return 0;
  if (errno != EINVAL) return errno;
  touch_pages(range, static_cast<size_t>(::getpagesize()));
  return 0;
}

// Zeroing the pages is most of the cost of pinning, and one core can't keep memory busy.
void fill_in_parallel(Range range) {
  const size_t threads = std::clamp<size_t>(range.size / kLeastForAThread, 1,
                                            std::min(usable_cores(), kMostFillingThreads));
  // One for each, since every request for huge pages disturbs all the cores.
  const size_t piece = round_up(range.size / threads + 1, kHugePage);
  // Relaxed: the joins order everything.
  std::atomic<size_t> next = 0;
  std::atomic<int> error = 0;
  const auto fill_pieces = [&] {
    for (size_t at; (at = next.fetch_add(piece, std::memory_order_relaxed)) < range.size;) {
      const int result = fill({range.start + at, std::min(piece, range.size - at)});
      if (result != 0) error.store(result, std::memory_order_relaxed);
    }
  };
  std::vector<std::thread> helpers;
  helpers.reserve(threads);
  try {
    while (helpers.size() + 1 < threads) {
      helpers.push_back(start_background_thread("ipcrc-fill", fill_pieces));
    }
  } catch (const std::system_error&) {
    // Fewer will do.
  }
  fill_pieces();
  for (std::thread& helper : helpers) helper.join();
  errno = error.load(std::memory_order_relaxed);
  if (errno != 0) throw_errno("fill host memory");
}

}  // namespace

// Without a file, the pages are made by map(), and end with unmap().
class PinnedMemory::Pages final : public Backing {
 public:
  Pages(PinnedMemory& source, int fd, size_t offset) : source_(source), fd_(fd), offset_(offset) {}

  void map(Range range) override {
    const Time began = Clock::now();
    void* const start = pointer_at(range.start);
    try {
      // Shared, as cudaHostAlloc's is. A fork would copy every private page that is pinned, or on
      // some kernels leave the GPU with the child's.
      const int flags = MAP_SHARED | MAP_FIXED | (fd_ < 0 ? MAP_ANONYMOUS : 0);
      if (::mmap(start, range.size, PROT_READ | PROT_WRITE, flags, fd_,
                 static_cast<off_t>(offset_)) == MAP_FAILED) {
        throw_errno("map host memory");
      }
      // A child's mapping would keep our locks on the file.
      if (fd_ >= 0) ::madvise(start, range.size, MADV_DONTFORK);
      ::madvise(start, range.size, MADV_HUGEPAGE);
      // Otherwise the faults would come inside the driver, one at a time.
      fill_in_parallel(range);
      if (source_.gpu_) source_.gpu_->attach(start, range.size);
    } catch (...) {
      source_.host_.unmap(range);
      throw;
    }
    source_.note(&Timings::pinning, began);
  }

  void unmap(Range range) noexcept override {
    const Time began = Clock::now();
    if (source_.gpu_) source_.gpu_->detach(pointer_at(range.start));
    source_.host_.unmap(range);
    source_.note(&Timings::unpinning, began);
  }

 private:
  PinnedMemory& source_;
  const int fd_;
  const size_t offset_;
};

Capacity PinnedMemory::capacity() {
  return memory_left();
}

size_t PinnedMemory::granularity() {
  return static_cast<size_t>(::getpagesize());
}

bool PinnedMemory::has_room_for(size_t size) {
  const Capacity left = capacity();
  return size + std::min(left.total / 64, 256 * kMiB) <= left.free;
}

std::unique_ptr<Backing> PinnedMemory::create(size_t size) {
  return has_room_for(size) ? std::make_unique<Pages>(*this, -1, 0) : nullptr;
}

std::unique_ptr<Backing> PinnedMemory::create_on(const Descriptor& file, size_t offset) {
  return std::make_unique<Pages>(*this, file.get(), offset);
}

void PinnedMemory::Timing::add(Duration time) {
  shortest = shortest == Duration::zero() ? time : std::min(shortest, time);
  longest = std::max(longest, time);
  total += time;
  ++count;
}

void PinnedMemory::note(Timing Timings::* timing, Time began) {
  std::lock_guard lock(mutex_);
  (timings_.*timing).add(Clock::now() - began);
}

PinnedMemory::Timings PinnedMemory::timings() {
  std::lock_guard lock(mutex_);
  return timings_;
}

void PinnedMemory::reset_extremes() {
  std::lock_guard lock(mutex_);
  for (Timing* one : {&timings_.pinning, &timings_.unpinning}) one->shortest = one->longest = {};
}

void PinnedMemory::reset_totals() {
  std::lock_guard lock(mutex_);
  for (Timing* one : {&timings_.pinning, &timings_.unpinning}) {
    *one = {{}, one->shortest, one->longest};
  }
}

}  // namespace ipcrc
