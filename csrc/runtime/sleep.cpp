#include "runtime/sleep.h"

#include "ipc/node.h"
#include "ipc/owner/limbo_report.h"
#include "os/interrupt.h"
#include "runtime/host_data.h"
#include "runtime/out_of_memory.h"
#include "runtime/reclaim.h"
#include "sleep/together.h"

namespace ipcrc {
namespace {

// The shared extents, our own and received ones, that the orders would put to sleep.
std::vector<Parting> partings_on(Runtime& runtime, Heap& heap, std::span<const SleepOrder> orders) {
  Node* node = runtime.find_node();
  if (node == nullptr) return {};
  std::vector<Parting> all = node->holder().plan_sleep(heap.driver(), orders);
  for (auto& [id, own] : node->owner().plan_sleep(heap.driver(), orders)) all.push_back(own.first);
  return all;
}

// So that nothing is put to sleep when a later backup would not fit.
void prepare_backups(Runtime& runtime, std::span<Heap* const> heaps,
                     std::span<const SleepOrder> orders) {
  size_t needed = 0;
  for (Heap* heap : heaps) {
    runtime.shared_backups(*heap).unpin(/*awake_too=*/false);
    const std::vector<Parting> partings = partings_on(runtime, *heap, orders);
    if (!partings.empty()) gather_descriptors(runtime.node().residences(), partings);
    needed += room_to_save(partings);
  }
  // One sleeper checks its own part exactly.
  if (needed == 0 && heaps.size() == 1) return;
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

void sleep_on(Runtime& runtime, Heap& heap, std::span<const SleepOrder> orders, SleepOutcome& all) {
  for (const SleepOrder& order : orders) {
    if (order.region == &kDefaultRegion)
      all.registered_bytes += empty_default_caches(runtime, heap);
    all.released_bytes += heap.release_free_extents(kDefaultPool, order.region);
  }
  Node* node = runtime.find_node();
  const bool on_host = heap.driver().index() == Driver::kHostIndex;
  SleepLimits limits{on_host ? newest_extent_of_heirs() : 0};
  std::map<ExtentId, Parting> own;
  if (node != nullptr) {
    for (const auto& [id, planned] : node->owner().plan_sleep(heap.driver(), orders)) {
      const auto& [parting, shared] = planned;
      if (parting.residence->is_asleep()) continue;
      if (!parting.residence->can_hand_over()) {
        all.stuck_bytes += parting.residence->size();
        continue;
      }
      own[id] = parting;
      limits.shared[id] = shared;
    }
  }
  Sleeper::Slept slept = runtime.sleeper(heap).sleep(orders, limits);
  all.released_bytes += slept.released_bytes;
  all.registered_bytes += slept.registered_bytes;
  if (node == nullptr) return;

  std::vector<ResidencePtr> asleep;
  for (auto& [id, backing] : slept.shared) {
    asleep.emplace_back(own[id].residence)->fall_asleep(std::move(backing), own[id].kept);
  }
  const Holder::Slept received =
      node->holder().sleep(heap.driver(), orders, limits.newest_inherited);
  asleep.insert(asleep.end(), received.residences.begin(), received.residences.end());
  all.released_bytes += received.released_bytes;
  all.registered_bytes += received.classic_bytes;
  all.stuck_bytes += received.stuck_bytes;
  leave_device(node->residences(), runtime.shared_backups(heap), asleep);
}

// Gives the memory back at once, if a failed wake has restored any.
void undo_restores(Runtime& runtime, Heap& heap, std::span<const ResidencePtr> asleep) {
  if (std::ranges::any_of(asleep, [](const ResidencePtr& one) {
        return one->state().phase == ResidenceState::kRestored;
      })) {
    leave_device(runtime.node().residences(), runtime.shared_backups(heap), asleep);
  }
}

// Returns 0, or else the bytes that it needs and could not have.
size_t try_to_wake(Runtime& runtime, Heap& heap, std::span<const Region* const> regions) {
  Sleeper& sleeper = runtime.sleeper(heap);
  Node* node = runtime.find_node();
  if (node == nullptr) return sleeper.wake(regions, {});

  std::vector<ResidencePtr> shared = node->holder().sleeping(heap.driver(), regions);
  size_t private_bytes = 0;
  for (const Region* region : regions) {
    for (const auto& extent : sleeping_part(heap, *region).extents) {
      ResidencePtr residence = node->owner().find_residence(extent->id());
      residence ? shared.push_back(std::move(residence))
                : void(private_bytes += extent->range().size);
    }
  }
  if (!shared.empty()) sleeper.require_no_capture("wake");
  SharedBackups::Restored back =
      bring_back(node->residences(), runtime.shared_backups(heap), shared, private_bytes);
  const auto is_own = [&](const Residence::Waking& one) {
    return one.residence()->table()->owner() == node->endpoint().self.name;
  };
  Sleeper::SharedBackings backings;
  for (const Residence::Waking& one : back.wakings) {
    if (is_own(one)) backings[one.residence()->id()] = one.backing();
  }
  if (const size_t needed = back.needed > 0 ? back.needed : sleeper.wake(regions, backings)) {
    backings.clear();
    back.wakings.clear();
    undo_restores(runtime, heap, shared);
    return needed;
  }
  for (Residence::Waking& one : back.wakings) {
    if (is_own(one)) one.commit();
  }
  node->holder().wake(heap.driver(), regions);
  return 0;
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

// `attempt` returns as try_to_wake() does.
template <class Attempt>
void wake_or_fail(Runtime& runtime, Heap& heap, Attempt attempt) {
  while (true) {
    try {
      const auto lock = runtime.lock_sleep();
      if (attempt() == 0) return;
      reclaim_before_failing(runtime, heap);
      if (const size_t needed = attempt()) fail_to_wake(runtime, heap, needed);
      return;
    } catch (const Interrupted&) {
      runtime.node().run_signal_handlers();
    }
  }
}

}  // namespace

std::vector<Heap*> heaps_that_can_sleep(Runtime& runtime) {
  if (Node* node = runtime.find_node()) {
    for (Driver* home : node->holder().homes()) runtime.heap(*home);
  }
  return runtime.all_heaps();
}

SleepOutcome sleep_regions(Runtime& runtime, std::span<Heap* const> heaps,
                           std::span<const SleepOrder> orders) {
  const auto lock = runtime.lock_sleep();
  for (Heap* heap : heaps) runtime.sleeper(*heap).require_no_capture("sleep");
  collect_thoroughly(runtime);
  prepare_backups(runtime, heaps, orders);
  const auto keepers = keep_common_blocks_awake(runtime);
  SleepOutcome all;
  for (Heap* heap : heaps) sleep_on(runtime, *heap, orders, all);
  return all;
}

void wake_regions(Runtime& runtime, std::span<Heap* const> heaps,
                  std::span<const Region* const> regions) {
  for (Heap* heap : heaps) {
    if (runtime.find_sleeper(*heap) == nullptr) continue;
    // What has been freed in its sleep needs no memory.
    const auto sleeping = sleeping_bytes_by_region(*heap);
    if (!sleeping.empty()) collect(runtime);
    for (const Region* region : regions) {
      if (sleeping.contains(region)) heap->release_free_extents(kDefaultPool, region);
    }
    wake_or_fail(runtime, *heap, [&] { return try_to_wake(runtime, *heap, regions); });
  }
}

std::vector<Residence::Waking> make_resident(Runtime& runtime,
                                             std::span<const ResidencePtr> asleep) {
  std::vector<Residence::Waking> all;
  for (const auto& group : by_device(asleep)) {
    Heap& heap = runtime.heap(*group.first);
    runtime.sleeper(heap).require_no_capture("attach");
    wake_or_fail(runtime, heap, [&] {
      SharedBackups::Restored back =
          bring_back(runtime.node().residences(), runtime.shared_backups(heap), group.second, 0);
      if (back.needed > 0) undo_restores(runtime, heap, group.second);
      std::ranges::move(back.wakings, std::back_inserter(all));
      return back.needed;
    });
  }
  return all;
}

Backup::View view_backup(Runtime& runtime, Range bytes) {
  Heap* heap = Heap::of(bytes.start);
  const bool is_own = heap != nullptr && heap->supply().source().is_shareable();
  const std::optional<SleepOfBlock> block = is_own ? sleep_at(bytes.start) : std::nullopt;
  if (is_own && (!block || block->sleep != Sleep::kShared))
    return runtime.sleeper(*heap).view(bytes);
  Node* node = runtime.find_node();
  if (const auto extents = node ? node->residences_under(bytes) : Node::Residing();
      !extents.empty()) {
    return view_shared_backup(bytes, extents);
  }
  throw std::invalid_argument(
      "this tensor is in no region of this process, so it never sleeps. Its memory is another "
      "allocator's, or has been freed.");
}

void drop_backups(Runtime& runtime) {
  const auto lock = runtime.lock_sleep();
  for (Heap* heap : runtime.all_heaps()) {
    if (runtime.find_sleeper(*heap) == nullptr) continue;
    runtime.sleeper(*heap).drop_backups();
    runtime.shared_backups(*heap).unpin(/*awake_too=*/true);
  }
  if (Node* node = runtime.find_node()) {
    for (const ResidencePtr& residence : node->residences().all()) residence->drop_backup();
  }
}

}  // namespace ipcrc
