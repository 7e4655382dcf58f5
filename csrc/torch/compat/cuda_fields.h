// Fields and settings that only some versions of PyTorch have. Each function does nothing, or gives
// the older behaviour, where its subject is missing.
#pragma once

#include "os/units.h"
#include "torch/compat/cuda_stock.h"

namespace ipcrc {

// Calls `fill` with the statistics' map from a private pool to its reserved bytes.
void with_private_pool_stats(auto& stats, const auto& fill) {
  if constexpr (requires { stats.reserved_bytes_by_private_pools; }) {
    fill(stats.reserved_bytes_by_private_pools);
  }
}

template <class Config = c10::CachingAllocator::AcceleratorAllocatorConfig>
void set_pinned_limits(auto& config_info) {
  if constexpr (requires { config_info.max_cached_size; }) {
    config_info.max_round_threshold = Config::pinned_max_round_threshold();
    config_info.max_cached_size = Config::pinned_max_cached_size();
  }
}

// What another process needs in order to map a segment at the same address.
void set_reservation(auto& segment_info, Range reservation, size_t granularity) {
  if constexpr (requires { segment_info.expandable_segment_base; }) {
    segment_info.expandable_segment_base = reservation.start;
    segment_info.expandable_reservation_size = reservation.size;
    segment_info.expandable_segment_size = granularity;
  }
}

void set_requested_size(auto& host_segment_info, size_t size) {
  if constexpr (requires { host_segment_info.requested_size; }) {
    host_segment_info.requested_size = size;
  }
}

// Whether the program wants to hear of requests that its memory fraction refuses.
template <class Config = cca::CUDAAllocatorConfig>
bool reports_rejections() {
  if constexpr (requires { Config::throw_on_cudamalloc_oom(); }) {
    return Config::throw_on_cudamalloc_oom();
  }
  return false;
}

}  // namespace ipcrc
