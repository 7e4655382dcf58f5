#include "runtime/graphs.h"

#include "ipc/node.h"
#include "pinned/pinned_heap.h"

namespace ipcrc {
namespace {

void tell_stock_allocator(Runtime& runtime, Heap& heap) {
  if (StockAllocator* stock = runtime.platform().stock_allocator()) {
    stock->follow_captures(heap.driver().index(), heap.captures());
  }
}

// Frees what was kept for graphs that have gone.
void follow_graphs(Runtime& runtime, Heap& heap) {
  if (Workspaces* workspaces = runtime.find_workspaces()) workspaces->follow_graphs(heap);
  try {
    if (PinnedHeap* pinned = runtime.find_pinned_heap()) pinned->follow_graphs();
  } catch (const std::runtime_error&) {
    // This may be a graph's destructor, and the device is broken or going away.
  }
}

}  // namespace

void begin_route(Runtime& runtime, Heap& heap, PoolId pool, PrivatePools::Filter filter) {
  if (heap.private_pools().end_failed_captures()) {
    resume_after_capture(runtime);
    follow_graphs(runtime, heap);
  }
  heap.captures().set_reuses_recorded_blocks(runtime.platform().reuses_recorded_blocks());
  const Stream current = current_stream(heap.driver());
  heap.private_pools().begin_route(pool, std::move(filter), current.handle, current.lasts);
  tell_stock_allocator(runtime, heap);
}

bool end_route(Runtime& runtime, Heap& heap, PoolId pool) {
  const bool ended = heap.private_pools().end_route(pool);
  tell_stock_allocator(runtime, heap);
  resume_after_capture(runtime);
  follow_graphs(runtime, heap);
  return ended;
}

void release_pool(Runtime& runtime, Heap& heap, PoolId pool) {
  heap.private_pools().release(pool);
  follow_graphs(runtime, heap);
}

void resume_after_capture(Runtime& runtime) {
  for (Heap* heap : runtime.all_heaps()) heap->resume_after_capture();
  if (Node* node = runtime.find_node()) node->holder().resume_after_capture();
}

void free_workspaces_into_pool(Runtime& runtime, Heap& heap, PoolId pool) {
  if (Workspaces* workspaces = runtime.find_workspaces()) workspaces->free_into_pool(heap, pool);
}

}  // namespace ipcrc
