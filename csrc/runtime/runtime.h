// Owns all that a process has of ours: its heaps, its record of captures, and its end of sharing.
// Each part is made at first use, so a program that only allocates starts no thread. Thread-safe.
//
// What involves several parts is beside this: allocate.h, reclaim.h, graphs.h and sleep.h.
#pragma once

#include "cublas/workspaces.h"
#include "ipc/settings.h"
#include "memory/mapped_memory.h"
#include "runtime/platform.h"

namespace ipcrc {

class Node;
class PinnedHeap;
class Residence;
class SharedBackups;
class Sleeper;
class UsageSummary;
class Windows;

struct Settings {
  SharingSettings sharing = {};
  // For the heaps of GPUs.
  ExtentPolicy policy = {};
};

class Runtime final : private SharingHooks {
 public:
  Runtime(Platform& platform, Settings settings);
  ~Runtime() override;

  Platform& platform() const { return platform_; }
  CaptureRecord& captures() { return captures_; }
  StreamFences& fences() { return fences_; }
  StreamProgress& progress() { return progress_; }
  // That of the devices' heaps, and that of pinned memory.
  Journal& journal() { return journal_; }
  Journal& pinned_journal() { return pinned_journal_; }

  // Each of these makes its part if need be.
  Heap& heap(Driver& driver);
  Sleeper& sleeper(Heap& heap);
  SharedBackups& shared_backups(Heap& heap);
  Node& node();
  Windows& windows();
  Workspaces& workspaces(Workspaces::Client& client);
  // The arguments count only for a new one. `gpu` has a context, or may get one.
  PinnedHeap& pinned_heap(Driver& gpu, size_t idle_limit);

  // These make nothing, and give null for a part that has not been needed.
  Heap* find_heap(int index) const {
    DeviceHeap* found = heaps_.find(index);
    return found ? &found->heap : nullptr;
  }
  std::vector<Heap*> all_heaps() const;
  Sleeper* find_sleeper(const Heap& heap) const;
  Node* find_node() const { return node_.get(); }
  Windows* find_windows() const { return windows_.get(); }
  Workspaces* find_workspaces() const { return workspaces_.get(); }
  PinnedHeap* find_pinned_heap() const { return pinned_heap_.get(); }

  // Whether `bytes` lie in one block of a heap, or one that is open here. Not so in a pool of
  // cudagraph trees, whose tensors must be copied first.
  bool can_send(Range bytes) const;
  // For a block of either kind: see Heap::record_stream().
  void record_stream(Address address, Stream stream) const;

  struct SleepTotals {
    size_t sleeping_bytes = 0;
    size_t backup_bytes = 0;
    size_t copied_bytes = 0;
  };
  SleepTotals sleep_totals(Heap& heap);
  // One sleep or wake happens at a time.
  std::unique_lock<Mutex<LockRank::kSleeping>> lock_sleep() {
    return std::unique_lock(sleep_mutex_);
  }

  // For the end of the process, when no thread of ours may call a driver.
  void stop_threads();

 private:
  struct DeviceHeap {
    DeviceHeap(Runtime& runtime, Driver& driver, ExtentPolicy policy)
        : memory(driver),
          heap(driver, memory, policy, runtime.fences_, runtime.journal_, &runtime,
               &runtime.progress_) {}

    MappedMemory memory;
    Heap heap;
  };

  struct DeviceSleeper;

  DeviceSleeper& device_sleeper(Heap& heap);
  void add_sleep_to(UsageSummary& summary);
  bool save_shared(std::span<const std::shared_ptr<Residence>> unsaved);
  void entered_limbo(Slot slot) override;
  void extents_released(std::span<const ExtentId> extents) override;

  Platform& platform_;
  const Settings settings_;
  Mutex<LockRank::kSleeping> sleep_mutex_;

  // Each may use those before it.
  CaptureRecord captures_;
  StreamFences fences_{captures_};
  StreamProgress progress_{captures_};
  Journal journal_, pinned_journal_;
  PerDevice<DeviceHeap> heaps_;
  PerDevice<DeviceSleeper> sleepers_;
  Lazy<Node> node_;
  Lazy<PinnedHeap> pinned_heap_;
  Lazy<Workspaces> workspaces_;
  Lazy<Windows> windows_;
};

}  // namespace ipcrc
