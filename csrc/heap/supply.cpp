#include "heap/supply.h"

#include <algorithm>

#include "heap/pool_id.h"
#include "memory/classic_memory.h"

namespace ipcrc {
namespace {

// Relaxed: it points to code.
std::atomic<size_t (*)()> margin_source = nullptr;

struct CountedBacking {
  CountedBacking(std::atomic<size_t>& reserved, size_t size) : reserved(reserved), size(size) {
    reserved.fetch_add(size, std::memory_order_relaxed);
  }
  ~CountedBacking() {
    backing.reset();
    reserved.fetch_sub(size, std::memory_order_relaxed);
  }

  std::atomic<size_t>& reserved;
  const size_t size;
  std::unique_ptr<Backing> backing;
};

}  // namespace

Supply::Supply(Driver& driver, MemorySource& source, ExtentPolicy policy)
    : driver_(driver),
      source_(source),
      policy_(policy),
      granularity_(source.granularity()),
      total_(source.capacity().total) {}

void Supply::set_margin_source(size_t (*source)()) {
  margin_source.store(source, std::memory_order_relaxed);
}

size_t Supply::margin() const {
  const auto source = margin_source.load(std::memory_order_relaxed);
  return source && policy_.limited && driver_.index() != Driver::kHostIndex ? source() : 0;
}

size_t Supply::segment_size(size_t pool_size, size_t size) const {
  if (!policy_.packed) {
    // Programs that register a MemPool's segments are tuned to the stock allocator's sizes.
    if (size_class_of(size) == SizeClass::kSmall) return 2 * kMiB;
    return size < 10 * kMiB ? 20 * kMiB : size;
  }
  // The number of segments grows as a logarithm, for less than a hundredth that is made early.
  const size_t least = std::clamp(pool_size / 128, kHugePage, 64 * kMiB);
  const size_t packed = round_up(round_up(least, size), granularity_);
  const size_t whole_pages = round_up(packed, kHugePage);
  return whole_pages - packed <= packed / 128 ? whole_pages : packed;
}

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
  if (const size_t left = margin(); left > 0 && source_.capacity().free < left + range.size)
    return nullptr;
  std::shared_ptr<Backing> backing = make_backing(range.size);
  return backing ? std::make_shared<Extent>(range, std::move(backing)) : nullptr;
}

std::shared_ptr<Extent> Supply::make_classic(size_t size) {
  const auto counted = std::make_shared<CountedBacking>(reserved_, size);
  std::unique_ptr<ClassicBacking> made =
      allows(0) ? ClassicBacking::create(*driver_.classic(), size) : nullptr;
  if (!made) return nullptr;
  const Range range{made->start(), size};
  counted->backing = std::move(made);
  return std::make_shared<Extent>(range, std::shared_ptr<Backing>(counted, counted->backing.get()));
}

std::shared_ptr<Backing> Supply::make_backing(size_t size) {
  // Counted first, so that two streams can't both take the last bytes under the limit.
  const auto counted = std::make_shared<CountedBacking>(reserved_, size);
  if (!allows(0)) return {};
  counted->backing = source_.create(size);
  if (!counted->backing) return {};
  return {counted, counted->backing.get()};
}

std::shared_ptr<Backing> Supply::adopt(std::unique_ptr<Backing> backing, size_t size) {
  const auto counted = std::make_shared<CountedBacking>(reserved_, size);
  counted->backing = std::move(backing);
  return {counted, counted->backing.get()};
}

}  // namespace ipcrc
