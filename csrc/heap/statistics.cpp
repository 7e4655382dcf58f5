#include "heap/statistics.h"

#include <algorithm>

namespace ipcrc {

void Statistics::enroll(Tally& tally) {
  std::lock_guard lock(mutex_);
  tallies_.push_back(&tally);
}

void Statistics::settle(Tally& tally) {
  std::lock_guard lock(mutex_);
  for (size_t cell = 0; cell < kCells; ++cell) {
    const Tally::Cell& own = tally.cells_[cell];
    if (Tally::get(own.current) <= Tally::get(own.ceiling)) continue;
    const Reading now = total(cell);
    kept_.cells[cell].peak = now.peak;
    share_out(cell, now.peak - now.current, &tally);
  }
}

// Half of the room goes to the stream that ran out, which is likeliest to need more.
void Statistics::share_out(size_t cell, int64_t room, const Tally* favoured) {
  const auto streams = static_cast<int64_t>(tallies_.size());
  const int64_t each = room / 2 / std::max<int64_t>(streams, 1);
  for (Tally* tally : tallies_) {
    Tally::Cell& own = tally->cells_[cell];
    const int64_t share = tally == favoured ? room - each * (streams - 1) : each;
    own.ceiling.store(Tally::get(own.current) + share, std::memory_order_relaxed);
  }
}

Reading Statistics::total(size_t cell) const {
  Reading sum;
  for (const Tally* tally : tallies_) {
    sum.current += Tally::get(tally->cells_[cell].current);
    sum.raised += Tally::get(tally->cells_[cell].raised);
  }
  sum.lowered = sum.raised - sum.current;
  sum.peak = std::max(kept_.cells[cell].peak, sum.current);
  return sum;
}

void Statistics::count(int64_t Readings::* event) {
  std::lock_guard lock(mutex_);
  ++(kept_.*event);
}

void Statistics::count_private(PoolId pool, SizeClass size_class, int64_t reserved) {
  if (pool == kDefaultPool) return;
  std::lock_guard lock(mutex_);
  for (const Scope scope : {Scope::kAll, scope_of(size_class)}) {
    Reading& reading = kept_.private_pools[pool][static_cast<size_t>(scope)];
    reading.peak = std::max(reading.peak, reading.current += reserved);
    (reserved > 0 ? reading.raised : reading.lowered) += std::abs(reserved);
  }
}

Readings Statistics::read() {
  std::lock_guard lock(mutex_);
  Readings readings = kept_;
  for (size_t cell = 0; cell < kCells; ++cell) {
    Reading& reading = readings.cells[cell] = total(cell);
    kept_.cells[cell].peak = reading.peak;
    reading.raised -= kept_.cells[cell].raised;
    reading.lowered -= kept_.cells[cell].lowered;
  }
  return readings;
}

void Statistics::reset_peaks() {
  std::lock_guard lock(mutex_);
  for (size_t cell = 0; cell < kCells; ++cell) {
    kept_.cells[cell].peak = total(cell).current;
    share_out(cell, 0, nullptr);
  }
  for (auto& [pool, scopes] : kept_.private_pools) {
    for (Reading& reading : scopes) reading.peak = reading.current;
  }
}

void Statistics::reset_accumulated() {
  std::lock_guard lock(mutex_);
  for (size_t cell = 0; cell < kCells; ++cell) {
    const Reading now = total(cell);
    kept_.cells[cell].raised = now.raised;
    kept_.cells[cell].lowered = now.lowered;
  }
  for (auto& [pool, scopes] : kept_.private_pools) {
    for (Reading& reading : scopes) reading.raised = reading.lowered = 0;
  }
  kept_.retries = kept_.failures = kept_.synchronizations = 0;
}

}  // namespace ipcrc
