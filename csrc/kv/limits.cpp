#include "kv/limits.h"

#include <pthread.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>

#include "os/units.h"

namespace ipcrc::kv {
namespace {

// What malloc takes for a new thread's arena: the addresses that it aligns one in, and its start.
constexpr size_t kArenaAddresses = 128 * kMiB, kArenaData = kMiB;

struct InUse {
  size_t addresses = 0, data = 0;
};

InUse in_use() {
  InUse pages;
  if (std::FILE* statm = std::fopen("/proc/self/statm", "re")) {
    if (std::fscanf(statm, "%zu %*u %*u %*u %*u %zu", &pages.addresses, &pages.data) != 2)
      pages = {};
    std::fclose(statm);
  }
  return {pages.addresses * ::getpagesize(), pages.data * ::getpagesize()};
}

size_t limit_on(int resource) {
  rlimit limit{};
  ::getrlimit(resource, &limit);
  return limit.rlim_cur == RLIM_INFINITY ? SIZE_MAX : limit.rlim_cur;
}

size_t stack_size() {
  pthread_attr_t defaults;
  size_t size = 0;
  ::pthread_attr_init(&defaults);
  ::pthread_attr_getstacksize(&defaults, &size);
  ::pthread_attr_destroy(&defaults);
  return size;
}

}  // namespace

size_t address_limit() {
  return limit_on(RLIMIT_AS);
}

size_t addresses_in_use() {
  return in_use().addresses;
}

size_t affordable_threads() {
  const size_t addresses = address_limit(), data = limit_on(RLIMIT_DATA);
  if (addresses == SIZE_MAX && data == SIZE_MAX) return SIZE_MAX;
  const auto fit = [](size_t limit, size_t used, size_t arena) {
    return (limit - std::min(limit, used)) / 4 / (stack_size() + arena);
  };
  const InUse used = in_use();
  return std::min(fit(addresses, used.addresses, kArenaAddresses),
                  fit(data, used.data, kArenaData));
}

}  // namespace ipcrc::kv
