#include "runtime/reclaim.h"

#include "ipc/node.h"
#include "os/interrupt.h"
#include "runtime/graphs.h"
#include "sleep/shared_backups.h"

namespace ipcrc {
namespace {

// How long an allocation that is about to fail waits for a killed holder to finish exiting.
constexpr Duration kDeathWait = std::chrono::seconds(2);

bool is_on_host(const Heap& heap) {
  return heap.driver().index() == Driver::kHostIndex;
}

void give_up_idle_workspaces(Runtime& runtime, Heap& heap, bool urgent) {
  if (Workspaces* workspaces = runtime.find_workspaces()) {
    workspaces->make_room(heap, Workspaces::calling_thread(), current_stream(heap.driver()).handle,
                          urgent);
  }
}

void free_caches(Runtime& runtime, Heap& heap, bool urgent) {
  if (is_on_host(heap)) return;
  if (StockAllocator* stock = runtime.platform().stock_allocator()) {
    const int device = heap.driver().index();
    stock->follow_captures(device, heap.captures());
    if (urgent) stock->empty_cache();
    heap.supply().set_stock_bytes(stock->reserved_bytes(device));
  }
  give_up_idle_workspaces(runtime, heap, urgent);
  runtime.platform().free_caches(heap, urgent);
}

void release_free_extents(Runtime& runtime, PoolId only) {
  only == kDefaultPool ? collect_thoroughly(runtime) : collect(runtime);
  for (Heap* heap : runtime.all_heaps()) heap->release_free_extents(only);
  if (Node* node = runtime.find_node()) node->holder().release_idle_imports();
}

}  // namespace

void catch_up(Runtime& runtime) {
  if (Node* node = runtime.find_node()) node->owner().catch_up();
}

void collect(Runtime& runtime) {
  resume_after_capture(runtime);
  if (Node* node = runtime.find_node()) {
    node->holder().tick();
    node->owner().collect();
  }
  for (Heap* heap : runtime.all_heaps()) heap->finish_waiting();
}

void collect_thoroughly(Runtime& runtime) {
  collect(runtime);
  Node* node = runtime.find_node();
  if (node == nullptr || !node->holder().awaits_streams()) return;
  for (Heap* heap : runtime.all_heaps()) heap->wait_for_device();
  collect(runtime);
}

void empty_cache(Runtime& runtime, PoolId only) {
  if (Workspaces* workspaces = runtime.find_workspaces(); workspaces && only == kDefaultPool) {
    for (Heap* heap : runtime.all_heaps()) {
      if (!is_on_host(*heap)) workspaces->empty_cache(*heap, Workspaces::calling_thread());
    }
  }
  release_free_extents(runtime, only);
  for (Heap* heap : runtime.all_heaps()) {
    if (only == kDefaultPool && runtime.find_sleeper(*heap))
      runtime.shared_backups(*heap).unpin(/*awake_too=*/false);
  }
}

void reclaim_before_growing(Runtime& runtime, Heap& heap) {
  free_caches(runtime, heap, /*urgent=*/false);
  Node* node = runtime.find_node();
  if (node && !heap.captures().under_way()) node->holder().resume_after_capture();
  catch_up(runtime);
}

void reclaim_before_failing(Runtime& runtime, Heap& heap) {
  free_caches(runtime, heap, /*urgent=*/true);
  collect_thoroughly(runtime);
  if (Node* node = runtime.find_node()) {
    const Time deadline = Clock::now() + kDeathWait;
    while (node->owner().has_dying_holder() && Clock::now() < deadline &&
           sleep_unless_interrupted(EventLoop::kPollStep)) {
    }
    node->holder().release_idle_imports();
  }
  heap.release_free_extents();
}

void make_room_for_stock(Runtime& runtime, Heap& heap) {
  give_up_idle_workspaces(runtime, heap, /*urgent=*/true);
  release_free_extents(runtime, kDefaultPool);
}

}  // namespace ipcrc
