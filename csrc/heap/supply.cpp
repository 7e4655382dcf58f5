#include "heap/supply.h"

#include <algorithm>

namespace ipcrc {
namespace {

struct Growth {
  // An extent is at least this fraction of its pool, so that their number grows as a logarithm.
  size_t pool_divisor;
  // Part of an extent can't be released, so one block must not pin too much.
  size_t largest;
};

// Unused GPU memory is lost to other programs. Untouched host memory costs nothing, but each host
// extent keeps a descriptor open.
constexpr Growth kDeviceGrowth{64, kGiB};
constexpr Growth kHostGrowth{8, 64 * kGiB};

}  // namespace

Supply::Supply(Driver& driver)
    : driver_(driver),
      granularity_(driver.granularity()),
      total_(driver.capacity().total),
      limit_(total_) {}

std::shared_ptr<Extent> Supply::make(Range hole, size_t shortfall, size_t pool_size) {
  const Growth growth = driver_.index() == Driver::kHostIndex ? kHostGrowth : kDeviceGrowth;
  const auto fit = [&](size_t size) {
    return std::min({round_up(size, granularity_), growth.largest, hole.size});
  };
  const size_t needed = fit(shortfall);
  const size_t generous = fit(pool_size / growth.pool_divisor);
  if (generous > needed) {
    if (auto extent = make_exactly({hole.start, generous})) return extent;
  }
  return make_exactly({hole.start, needed});
}

std::shared_ptr<Extent> Supply::make_exactly(Range range) {
  // Counted first, so that two streams can't both take the last bytes under the limit.
  struct Counted {
    std::atomic<size_t>& reserved;
    size_t size;
    std::optional<Extent> extent = std::nullopt;

    ~Counted() {
      extent.reset();
      reserved.fetch_sub(size, std::memory_order_relaxed);
    }
  };
  const std::shared_ptr<Counted> counted(new Counted{reserved_, range.size});
  if (reserved_.fetch_add(range.size, std::memory_order_relaxed) + range.size > limit()) return {};
  const std::optional<Driver::Handle> handle = driver_.create(range.size);
  if (!handle) return {};
  return {counted, &counted->extent.emplace(driver_, *handle, range)};
}

}  // namespace ipcrc
