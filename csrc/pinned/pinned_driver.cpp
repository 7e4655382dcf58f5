#include "pinned/pinned_driver.h"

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

void touch_pages(Range range, size_t step) {
  for (Address page = range.start; page < range.end(); page += step) {
    *static_cast<volatile char*>(pointer_at(page)) = 0;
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

Driver::Capacity PinnedDriver::capacity() {
  return memory_left();
}

size_t PinnedDriver::granularity() {
  return static_cast<size_t>(::getpagesize());
}

std::optional<Driver::Handle> PinnedDriver::create(size_t size) {
  // With nothing to spare, the program's next malloc would be its end.
  const Capacity left = capacity();
  const size_t margin = std::min(left.total / 64, 256 * kMiB);
  return size + margin <= left.free ? std::optional<Handle>(0) : std::nullopt;
}

void PinnedDriver::map(Range range, Handle) {
  void* const start = pointer_at(range.start);
  try {
    // Shared, as cudaHostAlloc's is. A fork would copy every private page that is pinned, or on
    // some kernels leave the GPU with the child's.
    if (::mmap(start, range.size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS | MAP_FIXED,
               -1, 0) == MAP_FAILED) {
      throw_errno("map host memory");
    }
    ::madvise(start, range.size, MADV_HUGEPAGE);
    // Otherwise the faults would come inside the driver, one at a time.
    fill_in_parallel(range);
    gpu_.attach(start, range.size);
  } catch (...) {
    HostDriver::unmap(range);
    throw;
  }
}

void PinnedDriver::unmap(Range range) noexcept {
  gpu_.detach(pointer_at(range.start));
  HostDriver::unmap(range);
}

}  // namespace ipcrc
