#include "ipc/owner/exports.h"

#include "heap/heap.h"

namespace ipcrc {

std::vector<ExportableExtent> Exports::under(Range block) {
  std::vector<ExportableExtent> extents;
  const BlockView view = Heap::view(block.start).value();
  for (const auto& extent : Heap::export_extents(block)) {
    if (view.classic) {
      // The extent is kept, so that its handle is never that of a later allocation.
      const auto hand_over = [extent, calls = Heap::of(block.start)->driver().classic()] {
        return Residence::Handover{.handle = calls->handle_of(extent->range().start)};
      };
      extents.push_back(
          {{.id = extent->id(), .range = extent->range(), .is_classic = true}, nullptr, hand_over});
      continue;
    }
    auto entry = by_id_.find(extent->id());
    // It is awake, since a shared block's extent gets its entry before it sleeps.
    if (entry == by_id_.end()) {
      Residences::TablePtr table = residences_.own_table();
      Supply& supply = Heap::of(block.start)->supply();
      const ResidencePtr added =
          table ? Residence::add(std::move(table), *extent, view.region->tag, supply) : nullptr;
      entry = by_id_.emplace(extent->id(), Export{added, view.region}).first;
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
