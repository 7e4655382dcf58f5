// A copy of a heap's segments and blocks.
#pragma once

#include "heap/heap.h"

namespace ipcrc {

struct SegmentView {
  struct Part {
    size_t size;
    size_t requested;
    // Live, or in limbo.
    bool allocated;
    // That, or waiting for other streams.
    bool active;
    Stack stack;
  };

  Range range;
  Range arena;
  StreamHandle stream;
  PoolId pool;
  SizeClass size_class;
  // Whether it is one extent for good.
  bool fixed;
  // It rises in the order in which extents are made, which the same program repeats.
  ExtentId first_extent;
  std::vector<Part> blocks;
  const Region* region;
  bool asleep;
  bool classic;
};

// In the order of addresses. With a private pool's id, only that pool's. What is asleep
// makes segments of its own.
std::vector<SegmentView> snapshot(Heap& heap, PoolId only = kDefaultPool);

}  // namespace ipcrc
