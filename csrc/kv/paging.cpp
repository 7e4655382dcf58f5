#include "kv/paging.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <utility>

#include "os/units.h"

namespace ipcrc::kv {

void prefetch(std::span<const std::byte> bytes) {
  // The kernel cuts a request down to the device's readahead, and this is the usual least.
  constexpr size_t kStep = 128 << 10;
  if (bytes.empty()) return;
  const Address start = address_of(bytes.data()), end = start + bytes.size();
  for (Address at = start - start % ::getpagesize(); at < end; at += kStep) {
    ::madvise(pointer_at(at), std::min(kStep, end - at), MADV_WILLNEED);
  }
}

void load_first_pages(int file, size_t pages) {
  const off_t length = pages * ::getpagesize();
  ::posix_fadvise(file, 0, length, POSIX_FADV_WILLNEED);
  std::byte last;
  [[maybe_unused]] const ssize_t waited = ::pread(file, &last, 1, length - 1);
}

bool has_waited_for_disk() {
  constexpr auto kFastestRead = std::chrono::microseconds(10);
  thread_local Time asked;
  thread_local long reads = 0;
  const Time now = Clock::now();
  if (now - std::exchange(asked, now) < kFastestRead) return false;
  rusage usage{};
  ::getrusage(RUSAGE_THREAD, &usage);
  const long before = std::exchange(reads, usage.ru_majflt + usage.ru_inblock);
  return reads != before;
}

}  // namespace ipcrc::kv
