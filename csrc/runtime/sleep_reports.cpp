#include "runtime/sleep_reports.h"

#include "ipc/node.h"
#include "sleep/shared_backups.h"
#include "sleep/sleeper.h"

namespace ipcrc {
namespace {

template <class List>
size_t shared_backup_bytes(const List& residences, const Driver& driver) {
  std::map<const ResidenceTable*, std::map<uint32_t, Peer>> others;
  size_t bytes = 0;
  for (const ResidencePtr& one : residences) {
    const size_t filled = &one->driver() == &driver ? one->filled_pages().size : 0;
    if (filled == 0) continue;
    const auto [alive, is_new] = others.try_emplace(one->table().get());
    if (is_new) alive->second = one->table()->others();
    if (!alive->second.contains(one->saver())) bytes += filled;
  }
  return bytes;
}

}  // namespace

std::vector<RegionReport> report_regions(Runtime& runtime, Heap& heap) {
  std::map<const Region*, RegionReport> reports;
  const auto of = [&](const Region* region) -> RegionReport& {
    return reports.try_emplace(region, RegionReport{region}).first->second;
  };
  if (Node* node = runtime.find_node()) {
    SharedByRegion all;
    node->holder().add_to(heap.driver(), all);
    node->owner().add_to(heap.driver(), all);
    for (auto& [region, shared] : all) {
      of(region) = {region, shared.received_bytes, false,
                    shared_backup_bytes(shared.residences, heap.driver()),
                    std::move(shared.awake_pids)};
    }
  }
  for (const auto& [region, usage] : usage_by_region(heap))
    of(region).used_bytes += usage.used_bytes;
  if (Sleeper* sleeper = runtime.find_sleeper(heap)) {
    for (const auto& [region, status] : sleeper->statuses()) {
      if (status.backup_bytes == 0 && !reports.contains(region)) continue;
      of(region).asleep = status.asleep;
      of(region).backup_bytes += status.backup_bytes;
    }
  }
  std::vector<RegionReport> all;
  for (auto& [region, report] : reports) all.push_back(std::move(report));
  return all;
}

SleepTotals sleep_totals(Runtime& runtime, Heap& heap) {
  SleepTotals totals;
  Sleeper* sleeper = runtime.find_sleeper(heap);
  if (sleeper == nullptr) return totals;
  for (const auto& [region, bytes] : sleeping_bytes_by_region(heap)) totals.sleeping_bytes += bytes;
  for (const auto& [region, status] : sleeper->statuses())
    totals.backup_bytes += status.backup_bytes;
  totals.copied_bytes = sleeper->copied_bytes() + runtime.shared_backups(heap).copied_bytes();
  if (Node* node = runtime.find_node()) {
    totals.sleeping_bytes += node->holder().imported_bytes(heap.driver(), /*asleep=*/true);
    totals.backup_bytes += shared_backup_bytes(node->residences().all(), heap.driver());
  }
  return totals;
}

void add_sleep_to(Runtime& runtime, UsageSummary& summary) {
  for (Heap* heap : runtime.all_heaps()) {
    const SleepTotals totals = sleep_totals(runtime, *heap);
    const auto add = [&](UsageSummary::Kind kind, size_t bytes) {
      if (bytes > 0) summary.row(kind, heap->driver()).add(bytes, /*in_limbo=*/false);
    };
    add(UsageSummary::Kind::kAsleep, totals.sleeping_bytes);
    add(UsageSummary::Kind::kBackups, totals.backup_bytes);
  }
}

}  // namespace ipcrc
