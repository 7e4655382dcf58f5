// Statistics and snapshots in PyTorch's forms, with the stock allocator's memory added in.
#pragma once

#include "heap/heap.h"
#include "torch/compat/cuda_stock.h"

namespace ipcrc {

// None of these creates a context on a device that is otherwise unused.

cca::DeviceStats device_stats(c10::DeviceIndex device);
// With `fixed_only`, it leaves out those of our segments that merge and move.
cca::SnapshotInfo snapshot_of(PoolId only, bool with_traces, bool fixed_only);
std::vector<cca::StreamSegmentSize> stream_sizes(c10::DeviceIndex device);
// The segment of ours that has `address` in it.
std::optional<Range> segment_around(Address address);

}  // namespace ipcrc
