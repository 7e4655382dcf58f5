#include "runtime/region_reports.h"

#include "ipc/node.h"
#include "sleep/sleeper.h"

namespace ipcrc {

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
                    backup_bytes_of({shared.residences.begin(), shared.residences.end()}),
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

}  // namespace ipcrc
