#include "torch/allocator/reports.h"

#include "heap/snapshot.h"
#include "runtime/reclaim.h"
#include "torch/allocator/history.h"
#include "torch/allocator/stock_memory.h"
#include "torch/compat/cuda_fields.h"
#include "torch/current_region.h"
#include "torch/devices.h"

namespace ipcrc {
namespace {

using c10::CachingAllocator::StatArray;

// The sum of two peaks is only an upper bound.
void add_readings(StatArray& to, const std::array<Reading, kScopes>& readings) {
  for (size_t scope = 0; scope < kScopes; ++scope) {
    to[scope].current += readings[scope].current;
    to[scope].peak += readings[scope].peak;
    to[scope].allocated += readings[scope].raised;
    to[scope].freed += readings[scope].lowered;
  }
}

cca::SegmentInfo segment_info(c10::DeviceIndex device, const SegmentView& segment) {
  cca::SegmentInfo info;
  info.device = device;
  info.registration_counter = static_cast<int32_t>(segment.first_extent);
  info.address = segment.range.start;
  info.total_size = segment.range.size;
  info.stream = segment.stream;
  info.is_large = segment.size_class != SizeClass::kSmall;
  // A program that asks for expandable segments may count on restoring a MemPool's elsewhere.
  info.is_expandable =
      !segment.fixed ||
      (!segment.classic &&
       c10::CachingAllocator::AcceleratorAllocatorConfig::use_expandable_segments());
  if (info.is_expandable) set_reservation(info, segment.arena, 2 * kMiB);
  info.owner_private_pool_id = segment.pool;
  for (const SegmentView::Part& block : segment.blocks) {
    info.blocks.push_back(
        {block.size, block.requested, 0, block.allocated, block.active, context_of(block.stack)});
    info.requested_size += block.requested;
    info.allocated_size += block.allocated ? block.size : 0;
    info.active_size += block.active ? block.size : 0;
  }
  return info;
}

// What is in force here, whatever the settings say.
cca::AllocatorConfigInfo config_info() {
  using Shared = c10::CachingAllocator::AcceleratorAllocatorConfig;
  cca::AllocatorConfigInfo info{};
  info.max_split_size = SIZE_MAX;
  info.expandable_segments = !CurrentRegion::get().classic;
  info.pinned_num_register_threads = cca::CUDAAllocatorConfig::pinned_num_register_threads();
  info.pinned_use_host_register = cca::CUDAAllocatorConfig::pinned_use_cuda_host_register();
  info.last_allocator_settings = Shared::last_allocator_settings();
  info.roundup_power2_divisions.resize(Shared::roundup_power2_divisions().size());
  set_pinned_limits(info);
  return info;
}

}  // namespace

cca::DeviceStats device_stats(c10::DeviceIndex device) {
  Heap* heap = runtime().find_heap(driver_at(device).index());
  cca::CUDAAllocator* stock = StockMemory::get().stock_if_started();
  cca::DeviceStats stats = stock ? stock->getDeviceStats(device) : cca::DeviceStats();
  stats.max_split_size = -1;
  if (heap == nullptr) return stats;
  catch_up(runtime());
  heap->finish_waiting();

  const Readings readings = heap->statistics().read();
  const auto add = [&](StatArray& to, Gauge gauge) {
    add_readings(to,
                 {readings(gauge), readings(gauge, Scope::kSmall), readings(gauge, Scope::kLarge)});
  };
  add(stats.allocation, Gauge::kAllocatedBlocks);
  add(stats.allocated_bytes, Gauge::kAllocatedBytes);
  add(stats.active, Gauge::kActiveBlocks);
  add(stats.active_bytes, Gauge::kActiveBytes);
  add(stats.requested_bytes, Gauge::kRequestedBytes);
  add(stats.segment, Gauge::kSegments);
  add(stats.reserved_bytes, Gauge::kReservedBytes);
  stats.num_alloc_retries += readings.retries;
  stats.num_ooms += readings.failures;
  stats.num_sync_all_streams += readings.synchronizations;
  stats.num_device_alloc += readings(Gauge::kExtents).raised;
  stats.num_device_free += readings(Gauge::kExtents).lowered;
  with_private_pool_stats(stats, [&](auto& reserved_bytes) {
    for (const auto& [pool, scopes] : readings.private_pools) {
      add_readings(reserved_bytes[pool], scopes);
    }
  });
  return stats;
}

cca::SnapshotInfo snapshot_of(PoolId only, bool with_traces, bool fixed_only) {
  cca::CUDAAllocator* stock = StockMemory::get().stock_if_started();
  cca::SnapshotInfo info = stock ? stock->snapshot(only, with_traces) : cca::SnapshotInfo();
  for (auto& trace : info.device_traces) {
    std::erase_if(trace,
                  [](const auto& entry) { return entry.action_ == cca::TraceEntry::SNAPSHOT; });
  }
  catch_up(runtime());
  std::map<c10::DeviceIndex, size_t> active;
  for (c10::DeviceIndex device = 0; device < c10::cuda::device_count(); ++device) {
    Heap* heap = runtime().find_heap(device);
    if (heap == nullptr) continue;
    size_t& bytes = active[device];
    for (const SegmentView& segment : snapshot(*heap, only)) {
      // Tools take the segments for what is reserved. torch_ipcrc/_compat/_snapshots.py lists
      // these.
      if (segment.asleep) continue;
      if (fixed_only && !segment.fixed) continue;
      bytes += info.segments.emplace_back(segment_info(device, segment)).active_size;
    }
  }
  if (with_traces) History::get().merge_into(info);
  // A snapshot shows only in the traces of later ones.
  for (const auto& [device, bytes] : active) {
    History::get().add(cca::TraceEntry::SNAPSHOT, device, {0, bytes}, nullptr, only, nullptr);
  }
  info.config_metadata = config_info();
  return info;
}

std::vector<cca::StreamSegmentSize> stream_sizes(c10::DeviceIndex device) {
  std::vector<cca::StreamSegmentSize> sizes;
  if (Heap* heap = runtime().find_heap(driver_at(device).index())) {
    heap->for_each_pool([&](const Pool& pool) {
      if (pool.traits().fixed || pool.reserved() == 0) return;
      sizes.emplace_back(static_cast<cudaStream_t>(pool.parent().stream().handle),
                         pool.size_class() == SizeClass::kSmall,
                         pool.reserved() - pool.sleeping_bytes());
    });
  }
  return sizes;
}

std::optional<Range> segment_around(Address address) {
  const std::optional<BlockView> block = Heap::view(address);
  if (!block) return std::nullopt;
  for (const SegmentView& segment : snapshot(*Heap::of(address), block->pool)) {
    if (segment.range.contains(block->range)) return segment.range;
  }
  return std::nullopt;
}

}  // namespace ipcrc
