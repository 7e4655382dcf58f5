#include "runtime/sleep.h"

#include "ipc/node.h"
#include "ipc/owner/limbo_report.h"
#include "runtime/host_data.h"
#include "runtime/out_of_memory.h"
#include "runtime/reclaim.h"

namespace ipcrc {
namespace {

// So that no device is put to sleep when a later one's backup would not fit.
void require_room_for_all(Runtime& runtime, std::span<Heap* const> heaps,
                          std::span<const Sleeper::Order> orders) {
  size_t needed = 0;
  for (Heap* heap : heaps) {
    auto usage = usage_by_region(*heap);
    auto statuses = runtime.sleeper(*heap).statuses();
    for (const auto [region, keep] : orders) {
      const size_t ready = keep ? usage[region].ready_bytes : 0;
      const size_t reusable = statuses[region].asleep ? 0 : statuses[region].backup_bytes;
      needed += ready - std::min(ready, reusable);
    }
  }
  runtime.sleeper(*heaps[0]).chunks().require_room(needed);
}

std::vector<std::shared_ptr<void>> keep_common_blocks_awake(Runtime& runtime) {
  std::vector<std::shared_ptr<void>> keepers;
  for (const Address address : runtime.platform().blocks_of_all_regions()) {
    if (const std::optional<BlockView> block = Heap::view(address))
      keepers.push_back(Heap::keep_awake(block->range));
  }
  return keepers;
}

// What belongs to no other region: idle workspaces, idle imports, and the stock allocator's cache.
// Returns what that allocator still has.
size_t empty_default_caches(Runtime& runtime, Heap& heap) {
  if (Node* node = runtime.find_node()) node->holder().release_idle_imports();
  if (heap.driver().index() == Driver::kHostIndex) return 0;
  if (Workspaces* workspaces = runtime.find_workspaces()) {
    workspaces->empty_cache(heap, Workspaces::calling_thread());
  }
  StockAllocator* stock = runtime.platform().stock_allocator();
  if (stock == nullptr) return 0;
  stock->empty_cache();
  return stock->reserved_bytes(heap.driver().index());
}

Sleeper::Slept sleep_on(Runtime& runtime, Heap& heap, std::span<const Sleeper::Order> orders) {
  Sleeper::Slept before;
  for (const Sleeper::Order& order : orders) {
    if (order.region == &kDefaultRegion)
      before.registered_bytes = empty_default_caches(runtime, heap);
    if (Node* node = runtime.find_node()) node->owner().unshare_idle(heap.driver(), *order.region);
    before.released_bytes += heap.release_free_extents(kDefaultPool, order.region);
  }
  const bool on_host = heap.driver().index() == Driver::kHostIndex;
  const Sleeper::Slept slept =
      runtime.sleeper(heap).sleep(orders, on_host ? newest_extent_of_heirs() : 0);
  return {before.released_bytes + slept.released_bytes,
          before.registered_bytes + slept.registered_bytes};
}

[[noreturn]] void fail_to_wake(Runtime& runtime, Heap& heap, size_t needed) {
  Node* node = runtime.find_node();
  const OutOfMemory account(
      heap, needed, node ? describe_limbo_of(node->owner().shared_blocks(), heap.driver()) : "");
  throw NoRoom(
      std::string(account.what()) +
      " Nothing was lost, and nothing on this device has woken. Free some memory and call wake() "
      "again, or give it a timeout to wait for another process.");
}

}  // namespace

Sleeper::Slept sleep_regions(Runtime& runtime, std::span<Heap* const> heaps,
                             std::span<const Sleeper::Order> orders) {
  for (Heap* heap : heaps) runtime.sleeper(*heap).require_no_capture("sleep");
  if (heaps.size() > 1) require_room_for_all(runtime, heaps, orders);
  collect_thoroughly(runtime);
  const auto keepers = keep_common_blocks_awake(runtime);
  Sleeper::Slept all;
  for (Heap* heap : heaps) {
    const Sleeper::Slept slept = sleep_on(runtime, *heap, orders);
    all.released_bytes += slept.released_bytes;
    all.registered_bytes += slept.registered_bytes;
  }
  return all;
}

void wake_regions(Runtime& runtime, std::span<Heap* const> heaps,
                  std::span<const Region* const> regions) {
  for (Heap* heap : heaps) {
    Sleeper* sleeper = runtime.find_sleeper(*heap);
    if (sleeper == nullptr) continue;
    // What has been freed in its sleep needs no memory.
    const auto sleeping = sleeping_bytes_by_region(*heap);
    for (const Region* region : regions) {
      if (sleeping.contains(region)) heap->release_free_extents(kDefaultPool, region);
    }
    if (sleeper->wake(regions) == 0) continue;
    reclaim_before_failing(runtime, *heap);
    if (const size_t needed = sleeper->wake(regions)) fail_to_wake(runtime, *heap, needed);
  }
}

std::vector<RegionReport> report_regions(Runtime& runtime, Heap& heap) {
  std::map<const Region*, RegionReport> reports;
  const auto of = [&](const Region* region) -> RegionReport& {
    return reports.try_emplace(region, RegionReport{region}).first->second;
  };
  if (Node* node = runtime.find_node()) {
    for (const SharedBlock& block : node->owner().shared_blocks()) {
      if (block.driver == &heap.driver())
        of(block.region).holders.insert(block.pids.begin(), block.pids.end());
    }
  }
  for (const auto& [region, usage] : usage_by_region(heap))
    of(region).used_bytes = usage.used_bytes;
  if (Sleeper* sleeper = runtime.find_sleeper(heap)) {
    for (const auto& [region, status] : sleeper->statuses()) {
      if (status.backup_bytes > 0 || reports.contains(region)) of(region).status = status;
    }
  }
  std::vector<RegionReport> all;
  for (auto& [region, report] : reports) all.push_back(std::move(report));
  return all;
}

}  // namespace ipcrc
