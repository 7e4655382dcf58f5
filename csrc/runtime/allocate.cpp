#include "runtime/allocate.h"

#include "ipc/node.h"
#include "ipc/owner/limbo_report.h"
#include "runtime/reclaim.h"

namespace ipcrc {
namespace {

// Only an ordinary request borrows, and only a block that the lender has free.
Address borrow(Heap& heap, Request request, const std::vector<PoolSpec>& lenders) {
  if (request.pool.id != kDefaultPool) return 0;
  for (const PoolSpec& lender : lenders) {
    request.pool = lender;
    if (const Address address = heap.search(request)) return address;
  }
  return 0;
}

// A block of the default region outlasts every pause. One of any other would sleep, and may be
// lost, with a tag that the graph did not ask for. So those are lent only `in_need`.
Address borrow_from_other_regions(Heap& heap, Request request, bool in_need) {
  const auto shares = [](const Region& region) {
    return &region == &kDefaultRegion || region.shares_graph_pools.load(std::memory_order_relaxed);
  };
  if (!request.pool.traits.captured || !shares(*request.region)) return 0;
  std::vector<const Region*> regions{request.region};
  for (const StreamPools* pools : heap.all_streams()) {
    const Region& region = pools->region();
    const bool lends = in_need ? shares(region) : &region == &kDefaultRegion;
    if (lends && pools->stream().handle == request.stream && &region != request.region)
      regions.push_back(&region);
  }
  if (regions.size() == 1) return 0;
  for (const Region* region : regions) {
    request.region = region;
    if (const Address address = heap.search(request)) return address;
  }
  return 0;
}

Address borrow_from_stock(Runtime& runtime, Heap& heap, const Request& request) {
  StockAllocator* stock = runtime.platform().stock_allocator();
  if (stock == nullptr || request.pool.id != kDefaultPool) return 0;
  for (const PoolSpec& lender : heap.private_pools().lenders()) {
    if (!lender.traits.stock) continue;
    const int device = heap.driver().index();
    if (const Address address = stock->borrow(device, lender.id, request.bytes, request.stream)) {
      return address;
    }
  }
  return 0;
}

Address allocate_from_stock(Runtime& runtime, Heap& heap, const Request& request) {
  StockAllocator& stock = *runtime.platform().stock_allocator();
  if (const Address address = stock.try_allocate(request.bytes, request.stream)) return address;
  make_room_for_stock(runtime, heap);
  return stock.allocate(request.bytes, request.stream);
}

[[noreturn]] void fail_to_allocate(Runtime& runtime, Heap& heap, size_t bytes) {
  heap.statistics().count(&Readings::failures);
  runtime.journal().flush();
  Node* node = runtime.find_node();
  throw OutOfMemory(heap, bytes,
                    node ? describe_limbo_of(node->owner().shared_blocks(), heap.driver()) : "");
}

}  // namespace

Address allocate_slowly(Runtime& runtime, Heap& heap, const Request& request) {
  if (request.bytes > FreeLists::kLargestSize) fail_to_allocate(runtime, heap, request.bytes);
  if (request.pool.traits.stock) return allocate_from_stock(runtime, heap, request);
  // The fast path has not looked for these.
  if (request.placement != Placement::kAnywhere) {
    if (const Address address = heap.search(request)) return address;
  }

  if (const Address address = heap.transfer(request)) return address;
  if (const Address address = borrow_from_other_regions(heap, request, /*in_need=*/false))
    return address;
  reclaim_before_growing(runtime, heap);
  if (const Address address = heap.grow(request)) return address;
  if (const Address address = borrow(heap, request, heap.private_pools().lenders())) return address;

  heap.statistics().count(&Readings::retries);
  reclaim_before_failing(runtime, heap);
  if (const Address address = heap.grow(request)) return address;
  if (const Address address = borrow_from_other_regions(heap, request, /*in_need=*/true))
    return address;
  // The stock allocator gives a foreign graph's temporaries to later tensors of its stream, so a
  // program that fits there counts on that.
  if (const Address address = borrow(heap, request, {{kForeignGraphs, {}}})) return address;
  if (const Address address = borrow_from_stock(runtime, heap, request)) return address;
  fail_to_allocate(runtime, heap, request.bytes);
}

}  // namespace ipcrc
