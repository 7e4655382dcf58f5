#include "pinned/pinned_driver.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>

#include "pinned/memory_left.h"

namespace ipcrc {
namespace {

// MADV_POPULATE_WRITE of Linux 5.14 and MADV_COLLAPSE of 6.1, which older headers lack.
constexpr int kPopulate = 23;
constexpr int kCollapse = 25;

void touch_pages(Range range, size_t step) {
  for (Address page = range.start; page < range.end(); page += step) {
    *static_cast<volatile char*>(pointer_at(page)) = 0;
  }
}

// Most machines give shared memory no huge pages on a fault, and do on request. That needs one
// small page in each. Whatever stays small only takes longer.
void ask_for_huge_pages(Range range) {
  range.size -= range.size % kHugePage;
  ::madvise(pointer_at(range.start), range.size, MADV_HUGEPAGE);
  touch_pages(range, kHugePage);
  ::madvise(pointer_at(range.start), range.size, kCollapse);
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
    ask_for_huge_pages(range);
    // Otherwise the faults would come inside the driver, under a lock that other threads need.
    if (::madvise(start, range.size, kPopulate) != 0) {
      if (errno != EINVAL) throw_errno("fill host memory");
      touch_pages(range, granularity());
    }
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
