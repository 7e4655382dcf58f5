#include "heap/statistics.h"

#include <algorithm>

namespace ipcrc {

void Statistics::enroll(Tally& tally) {
  std::lock_guard lock(mutex_);
  tallies_.push_back(&tally);
}

[[gnu::noinline]] void Statistics::settle(Tally& tally) {
  std::lock_guard lock(mutex_);
  // Borrowing never finds out that every stream could have slack again, so add up now and then.
  const bool may_borrow = ++kept_.settlements % kBorrowsInARow != 0;
  for (size_t cell = 0; cell < kCells; ++cell) {
    Tally::Cell& own = tally.cells_[cell];
    if (own.slack() < 0 && !(may_borrow && borrow(cell, own))) settle(cell, own);
  }
}

// Takes slack from the tally that last ran short. Streams that allocate in turn near the peak then
// pass the slack along, and no count has to be added up over all streams.
bool Statistics::borrow(size_t cell, Tally::Cell& own) {
  Tally::Cell*& last = last_short_[cell];
  const int64_t missing = -own.slack();
  if (last == nullptr || last->slack() < missing) return false;
  Tally::add(own.ceiling, last->give_up(missing));
  last = &own;
  return true;
}

// Other streams keep their ceilings if they can. In a steady state each stream then has the ceiling
// that it needs, and none has to settle again.
void Statistics::settle(size_t cell, Tally::Cell& own) {
  ++kept_.sums;
  const Reading now = total(cell);
  kept_.cells[cell].peak = now.peak;
  int64_t room = now.peak - now.current;
  for (const Tally* tally : tallies_) room -= std::max<int64_t>(tally->cells_[cell].slack(), 0);
  last_short_[cell] = room <= 0 ? &own : nullptr;
  for (size_t turn = 0; room < 0 && turn < tallies_.size(); ++turn) {
    const auto slack = [cell](const Tally* tally) { return tally->cells_[cell].slack(); };
    room += (*std::ranges::max_element(tallies_, {}, slack))->cells_[cell].give_up(-room);
  }
  own.set_slack(std::max<int64_t>(room, 0) / std::ssize(tallies_));
}

Reading Statistics::total(size_t cell) const {
  Reading sum;
  for (const Tally* tally : tallies_) {
    sum.current += Tally::get(tally->cells_[cell].current);
    sum.raised +=
        tally->raised(static_cast<Gauge>(cell % kGauges), static_cast<Scope>(cell / kGauges));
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

int64_t Statistics::current(Gauge gauge) {
  std::lock_guard lock(mutex_);
  return total(cell_of(gauge, Scope::kAll)).current;
}

void Statistics::reset_peaks() {
  std::lock_guard lock(mutex_);
  for (size_t cell = 0; cell < kCells; ++cell) {
    kept_.cells[cell].peak = total(cell).current;
    for (Tally* tally : tallies_) tally->cells_[cell].set_slack(0);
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
