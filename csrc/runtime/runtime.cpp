#include "runtime/runtime.h"

#include "ipc/node.h"
#include "pinned/pinned_heap.h"
#include "sleep/shared_backups.h"
#include "sleep/sleeper.h"
#include "window/windows.h"

namespace ipcrc {

struct Runtime::DeviceSleeper {
  DeviceSleeper(Runtime& runtime, Heap& heap)
      : memory(addresses, heap.driver().streams()),
        make_hasher([&] { return runtime.platform_.make_hasher(heap.driver()); }),
        sleeper(heap, {addresses, memory}, make_hasher, runtime),
        shared_backups(heap, addresses, memory, make_hasher) {}

  HostDriver addresses;
  PinnedMemory memory;
  MakeHasher make_hasher;
  Sleeper sleeper;
  SharedBackups shared_backups;
};

Runtime::Runtime(Platform& platform, Settings settings)
    : platform_(platform), settings_(std::move(settings)) {}

Runtime::~Runtime() = default;

Heap& Runtime::heap(Driver& driver) {
  const auto make = [&] {
    const bool host = driver.index() == Driver::kHostIndex;
    auto made = std::make_unique<DeviceHeap>(*this, driver,
                                             host ? ExtentPolicy::for_host() : settings_.policy);
    if (!host) made->heap.supply().set_fraction(platform_.memory_fraction());
    return made;
  };
  return heaps_.find_or(driver.index(), make).heap;
}

std::vector<Heap*> Runtime::all_heaps() const {
  std::vector<Heap*> all;
  for (DeviceHeap* one : heaps_.all()) all.push_back(&one->heap);
  return all;
}

Runtime::DeviceSleeper& Runtime::device_sleeper(Heap& heap) {
  const auto make = [&] { return std::make_unique<DeviceSleeper>(*this, heap); };
  return sleepers_.find_or(heap.driver().index(), make);
}

Sleeper& Runtime::sleeper(Heap& heap) {
  return device_sleeper(heap).sleeper;
}

SharedBackups& Runtime::shared_backups(Heap& heap) {
  return device_sleeper(heap).shared_backups;
}

Sleeper* Runtime::find_sleeper(const Heap& heap) const {
  DeviceSleeper* found = sleepers_.find(heap.driver().index());
  return found ? &found->sleeper : nullptr;
}

Node& Runtime::node() {
  return node_.get_or([this] {
    const Node::Hooks hooks{
        [this](UsageSummary& summary) { add_sleep_to(summary); },
        [this](std::span<const ResidencePtr> unsaved) { return save_shared(unsaved); }};
    return std::make_unique<Node>(platform_, fences_, settings_.sharing, hooks);
  });
}

Runtime::SleepTotals Runtime::sleep_totals(Heap& heap) {
  SleepTotals totals;
  Sleeper* found = find_sleeper(heap);
  if (found == nullptr) return totals;
  for (const auto& [region, bytes] : sleeping_bytes_by_region(heap)) totals.sleeping_bytes += bytes;
  for (const auto& [region, status] : found->statuses()) totals.backup_bytes += status.backup_bytes;
  totals.copied_bytes = found->copied_bytes() + shared_backups(heap).copied_bytes();
  if (Node* started = find_node()) {
    totals.sleeping_bytes += started->holder().imported_bytes(heap.driver(), /*asleep=*/true);
    totals.backup_bytes += backup_bytes_of(by_device(started->residences().all())[&heap.driver()]);
  }
  return totals;
}

void Runtime::add_sleep_to(UsageSummary& summary) {
  for (Heap* heap : all_heaps()) {
    const SleepTotals totals = sleep_totals(*heap);
    const auto add = [&](UsageSummary::Kind kind, size_t bytes) {
      if (bytes > 0) summary.row(kind, heap->driver()).add(bytes, /*in_limbo=*/false);
    };
    add(UsageSummary::Kind::kAsleep, totals.sleeping_bytes);
    add(UsageSummary::Kind::kBackups, totals.backup_bytes);
  }
}

bool Runtime::save_shared(std::span<const ResidencePtr> unsaved) {
  bool any = false;
  for (const auto& [driver, group] : by_device(unsaved))
    any |= shared_backups(heap(*driver)).save(group);
  return any;
}

Windows& Runtime::windows() {
  Node& started = node();
  return windows_.get_or([&] { return std::make_unique<Windows>(started); });
}

Workspaces& Runtime::workspaces(Workspaces::Client& client) {
  return workspaces_.get_or([&] { return std::make_unique<Workspaces>(client); });
}

PinnedHeap& Runtime::pinned_heap(Driver& gpu, size_t idle_limit) {
  return pinned_heap_.get_or([&] {
    auto made = std::make_unique<PinnedHeap>(
        gpu, captures_, pinned_journal_,
        [this](Driver& capturing) -> PrivatePools& { return heap(capturing).private_pools(); });
    made->set_idle_limit(idle_limit);
    return made;
  });
}

bool Runtime::can_send(Range bytes) const {
  if (Heap::has_block(bytes) && !Heap::is_recycled(bytes.start)) return true;
  Node* started = find_node();
  return started && started->holder().has(bytes);
}

void Runtime::record_stream(Address address, Stream stream) const {
  Heap::record_stream(address, stream);
  if (Node* started = find_node()) started->holder().record_stream(address, stream);
}

void Runtime::stop_threads() {
  if (PinnedHeap* pinned = find_pinned_heap()) pinned->stop_threads();
  if (Windows* all = find_windows()) all->stop();
  if (Node* started = find_node()) {
    started->prepare_to_exit();
    started->stop_serving();
  }
}

void Runtime::entered_limbo(Slot slot) {
  node().owner().entered_limbo(slot);
}

void Runtime::extents_released(std::span<const ExtentId> extents) {
  Node* started = find_node();
  if (started == nullptr) return;
  started->owner().forget_extents(extents);
  started->server().withdraw(extents);
}

}  // namespace ipcrc
