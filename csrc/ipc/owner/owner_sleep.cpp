// The part of Owner that tells sleep about its shared blocks.
#include "heap/heap.h"
#include "ipc/owner/owner.h"

namespace ipcrc {

std::map<ExtentId, std::pair<Parting, Range>> Owner::plan_sleep(
    const Driver& driver, std::span<const SleepOrder> orders) {
  std::map<ExtentId, std::pair<Parting, Range>> plan;
  std::lock_guard lock(mutex_);
  refresh();
  for (const Record& record : records_) {
    if (record.range.size == 0 || &record.driver() != &driver) continue;
    const auto order = std::ranges::find(orders, Heap::view(record.range.start).value().region,
                                         &SleepOrder::region);
    if (order == orders.end() || order->region->classic) continue;
    for (const ExportableExtent& extent : exports_.under(record.range)) {
      if (!extent.residence) continue;
      auto& [parting, shared] = plan[extent.record.id];
      shared = hull(shared, overlap(record.range, extent.record.range));
      const Range kept{shared.start - extent.record.range.start, shared.size};
      parting = {extent.residence, order->keep ? kept : Range()};
    }
  }
  return plan;
}

std::vector<ExportableExtent> Owner::extents_under(Range bytes) {
  std::lock_guard lock(mutex_);
  const std::optional<BlockView> block = Heap::view(bytes.start);
  if (!block || block->slot == kNoSlot) return {};
  return exports_.under(overlap(bytes, block->range));
}

ResidencePtr Owner::find_residence(ExtentId id) {
  std::lock_guard lock(mutex_);
  return exports_.find(id);
}

void Owner::forget_extents(std::span<const ExtentId> extents) {
  for (const ExtentId id : extents) {
    // Freeing its memory takes a while, so that happens without the lock.
    const ResidencePtr last = find_residence(id);
    if (last) last->retire();
    std::lock_guard lock(mutex_);
    exports_.remove(id);
  }
}

void Owner::add_to(const Driver& driver, SharedByRegion& regions) {
  std::lock_guard lock(mutex_);
  refresh();
  std::map<uint64_t, uint32_t> seats;
  for (const auto& [id, one] : exports_.all()) {
    if (!one.residence || &one.residence->driver() != &driver) continue;
    if (regions[one.region].residences.insert(one.residence).second && seats.empty()) {
      seats[self_.name] = one.residence->table()->seat();
      for (const auto& [seat, peer] : one.residence->table()->others()) seats[peer.name] = seat;
    }
  }
  for (Slot slot = 0; slot < records_.size(); ++slot) {
    const Range block = records_[slot].range;
    if (block.size == 0 || &records_[slot].driver() != &driver || !is_marked(slot)) continue;
    const std::vector<ExportableExtent> extents = exports_.under(block);
    for (const auto& holder : holders_) {
      const auto seat = seats.find(holder->peer.name);
      const auto is_awake = [&](const ExportableExtent& one) {
        return !one.residence || seat == seats.end() || one.residence->is_awake_in(seat->second);
      };
      if (holder->peer != self_ && holder->table.marked(slot) &&
          std::ranges::any_of(extents, is_awake)) {
        regions[Heap::view(block.start).value().region].awake_pids.insert(holder->pid_to_show());
      }
    }
  }
}

}  // namespace ipcrc
