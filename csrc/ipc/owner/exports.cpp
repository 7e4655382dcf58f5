#include "ipc/owner/exports.h"

#include "heap/heap.h"

namespace ipcrc {

std::vector<ExportableExtent> Exports::under(Range block) {
  std::vector<ExportableExtent> extents;
  for (const auto& extent : Heap::export_extents(block)) {
    auto entry = by_id_.find(extent->id());
    // It is awake, since a shared block's extent gets its entry before it sleeps.
    if (entry == by_id_.end()) {
      const Region* region = Heap::view(block.start).value().region;
      Residences::TablePtr table = residences_.own_table();
      Supply& supply = Heap::of(block.start)->supply();
      const ResidencePtr added =
          table ? Residence::add(std::move(table), *extent, region->tag, supply) : nullptr;
      entry = by_id_.emplace(extent->id(), Export{added, region}).first;
    }
    ExportableExtent& one = extents.emplace_back();
    one.record = {extent->id(), extent->range()};
    one.residence = entry->second.residence;
    if (one.residence) {
      one.hand_over = [residence = one.residence] { return residence->hand_over(); };
    } else {
      one.hand_over = [backing = extent->backing()] {
        return Residence::Handover{backing->export_file()};
      };
    }
  }
  return extents;
}

ResidencePtr Exports::find(ExtentId id) const {
  const auto entry = by_id_.find(id);
  return entry == by_id_.end() ? nullptr : entry->second.residence;
}

}  // namespace ipcrc
