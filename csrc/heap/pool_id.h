// What tells the pools of one stream apart.
#pragma once

#include <cstdint>
#include <utility>

#include "driver/stream_progress.h"

namespace ipcrc {

inline constexpr PoolId kDefaultPool{0, 0};
// All graphs of foreign captures share one pool. PyTorch counts its own ids up from 1.
inline constexpr PoolId kForeignGraphs{~0ull, 0};

// Stands for the stream of blocks that pass between streams. Whoever has one frees it only once no
// queued work uses it. No private pool takes them. They are of the default region, and never sleep.
inline const StreamHandle kNoStream = pointer_at(UINTPTR_MAX);

struct PoolTraits {
  // Each extent is a segment of its own, and never moves: NCCL registers those of a MemPool.
  bool fixed = false;
  // Each extent is classic memory, and an arena of its own. Such a pool is fixed too.
  bool classic = false;
  // A block takes a whole segment.
  bool no_split = false;
  // Its free blocks serve ordinary requests that would fail otherwise.
  bool lends = false;
  // It has an allocator of its own, so the stock allocator serves it.
  bool stock = false;
  // A graph has been captured into it, and may keep data in its free blocks between replays.
  bool captured = false;
  // Cudagraph trees take its blocks back by force, so none can be shared.
  bool recycled = false;
  // Its idle extents can go to the same pool of another stream.
  bool transfers = false;
  // The last epoch before its latest capture, or before the first of several that overlap.
  Epoch before_capture = 0;
};

struct PoolSpec {
  PoolId id = kDefaultPool;
  PoolTraits traits;
};

// Small blocks are kept apart, or a long-lived one would pin a large extent. The line is where
// PyTorch's statistics draw it. For the same reason some of the smallest large blocks lie in a
// medium pool: see ExtentPolicy::largest_medium.
enum class SizeClass : uint8_t { kSmall, kLarge, kMedium };

// Never kMedium.
constexpr SizeClass size_class_of(size_t size) {
  return size <= kMiB ? SizeClass::kSmall : SizeClass::kLarge;
}

}  // namespace ipcrc
