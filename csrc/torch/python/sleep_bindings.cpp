// What torch_ipcrc/_sleep.py needs. Python knows a region by its address.
#include <cstring>

#include "heap/snapshot.h"
#include "runtime/region_reports.h"
#include "runtime/sleep.h"
#include "torch/current_region.h"
#include "torch/devices.h"
#include "torch/python/bindings.h"

namespace ipcrc {
namespace {

const Region* region_at(Address address) {
  return static_cast<const Region*>(pointer_at(address));
}

// No index stands for every GPU. A device on which there never was memory has nothing to do.
std::vector<Heap*> heaps_of(std::optional<int> device_index) {
  std::vector<Heap*> heaps = heaps_that_can_sleep(runtime());
  std::erase_if(heaps, [&](const Heap* heap) {
    const int index = heap->driver().index();
    return device_index ? index != *device_index : index == Driver::kHostIndex;
  });
  return heaps;
}

// `ps` finds only a process that listens.
void start_listening() {
  try {
    node();
  } catch (const std::runtime_error&) {
    // Sleep itself needs no socket.
  }
}

std::tuple<size_t, size_t, size_t> sleep_binding(
    const std::vector<std::pair<Address, bool>>& regions, std::optional<int> device_index) {
  std::vector<SleepOrder> orders;
  for (const auto& [region, keep] : regions) orders.push_back({region_at(region), keep});
  const std::vector<Heap*> heaps = heaps_of(device_index);
  if (heaps.empty()) return {};
  const SleepOutcome slept = sleep_regions(runtime(), heaps, orders);
  start_listening();
  return {slept.released_bytes, slept.registered_bytes, slept.stuck_bytes};
}

void wake_binding(const std::vector<Address>& addresses, std::optional<int> device_index) {
  std::vector<const Region*> regions;
  std::ranges::transform(addresses, std::back_inserter(regions), region_at);
  wake_regions(runtime(), heaps_of(device_index), regions);
}

c10::Storage backup_storage(const c10::Storage& storage) {
  const Range bytes = bytes_of(storage);
  Backup::View view = view_backup(runtime(), bytes);
  using Token = std::shared_ptr<void>;
  c10::DataPtr data(
      pointer_at(view.on_host), new Token(std::move(view.token)),
      [](void* token) { delete static_cast<Token*>(token); }, c10::kCPU);
  return {c10::Storage::use_byte_size_t(), bytes.size, std::move(data)};
}

auto region_rows() {
  std::vector<std::tuple<Address, int, size_t, bool, size_t, std::set<int64_t>>> rows;
  for (Heap* heap : heaps_that_can_sleep(runtime())) {
    for (RegionReport& one : report_regions(runtime(), *heap)) {
      rows.emplace_back(address_of(one.region), heap->driver().index(), one.used_bytes, one.asleep,
                        one.backup_bytes, std::move(one.awake_pids));
    }
  }
  return rows;
}

auto sleeping_segments() {
  std::vector<std::tuple<Address, int, Address, size_t, size_t, Address, PoolId>> rows;
  for (Heap* heap : heaps_of(std::nullopt)) {
    if (sleeping_bytes_by_region(*heap).empty()) continue;
    for (const SegmentView& segment : snapshot(*heap)) {
      if (!segment.asleep) continue;
      size_t allocated = 0;
      for (const SegmentView::Part& block : segment.blocks)
        allocated += block.allocated ? block.size : 0;
      rows.emplace_back(address_of(segment.region), heap->driver().index(), segment.range.start,
                        segment.range.size, allocated, address_of(segment.stream), segment.pool);
    }
  }
  return rows;
}

}  // namespace

void bind_sleep(py::module_& module) {
  module.def("default_region", [](bool classic) {
    return address_of(classic ? &kClassicDefaultRegion : &kDefaultRegion);
  });
  module.def("new_region", [](const std::string& tag, bool classic) {
    return address_of(new Region{::strdup(tag.c_str()), classic});
  });
  module.def("make_default_always_classic", &CurrentRegion::make_default_always_classic);
  module.def("enter_region", [](Address region) { CurrentRegion::enter(*region_at(region)); });
  module.def("leave_region", [](Address region) { CurrentRegion::leave(*region_at(region)); });

  module.def("sleep", &sleep_binding, WithoutGil());
  module.def("wake", &wake_binding, WithoutGil());
  module.def("backup_storage", &backup_storage, WithoutGil());
  module.def("drop_backups", [] { drop_backups(runtime()); }, WithoutGil());
  module.def("regions", &region_rows, WithoutGil());
  module.def("sleeping_segments", &sleeping_segments, WithoutGil());
  module.def("keep_awake", [](const c10::Storage& storage) {
    using Keeper = std::shared_ptr<void>;
    return py::capsule(new Keeper(Heap::keep_awake(bytes_of(storage))),
                       [](void* keeper) { delete static_cast<Keeper*>(keeper); });
  });
}

}  // namespace ipcrc
