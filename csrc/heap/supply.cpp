#include "heap/supply.h"

#include <algorithm>

namespace ipcrc {

Supply::Supply(Driver& driver, ExtentPolicy policy)
    : driver_(driver),
      policy_(policy),
      granularity_(driver.granularity()),
      total_(driver.capacity().total) {}

size_t Supply::generous_size(size_t pool_size, size_t load) const {
  const size_t usual = std::min(pool_size / policy_.pool_divisor, policy_.largest);
  const size_t ahead = std::min(load / policy_.load_divisor, policy_.most_ahead);
  // No other stream or process could use what is left over, so only while there is plenty.
  return load >= policy_.least_load && ahead > usual && may_have(16 * ahead) ? ahead : usual;
}

std::shared_ptr<Extent> Supply::make(Range hole, size_t shortfall, size_t block_size,
                                     size_t generous) {
  const size_t largest =
      std::max({policy_.largest, block_size / policy_.most_for_a_block, generous});
  const auto fit = [&](size_t size) {
    return std::min(round_up(std::min(size, largest), granularity_), hole.size);
  };
  const size_t needed = fit(shortfall);
  if (fit(generous) > needed) {
    if (auto extent = make_exactly({hole.start, fit(generous)})) return extent;
  }
  return make_exactly({hole.start, needed});
}

std::shared_ptr<Extent> Supply::make_exactly(Range range) {
  // Counted first, so that two streams can't both take the last bytes under the limit.
  struct Counted {
    std::atomic<size_t>& reserved;
    size_t size;
    std::optional<OwnedHandle> handle = std::nullopt;

    ~Counted() {
      handle.reset();
      reserved.fetch_sub(size, std::memory_order_relaxed);
    }
  };
  const std::shared_ptr<Counted> counted(new Counted{reserved_, range.size});
  reserved_.fetch_add(range.size, std::memory_order_relaxed);
  if (!allows(0)) return {};
  const std::optional<Driver::Handle> handle = driver_.create(range.size);
  if (!handle) return {};
  const std::shared_ptr<const OwnedHandle> owned(counted,
                                                 &counted->handle.emplace(driver_, *handle));
  return std::make_shared<Extent>(owned, range);
}

}  // namespace ipcrc
