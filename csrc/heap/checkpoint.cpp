#include "heap/checkpoint.h"

namespace ipcrc {

std::vector<Checkpoint::Entry> Checkpoint::entries_of(Heap& heap, PoolId id) {
  if (heap.private_pools().users(id) == 0) {
    throw std::runtime_error(
        "this pool does not exist, or nothing uses it any more. Keep one of its graphs alive.");
  }
  std::vector<Entry> entries;
  heap.for_each_pool([&](const Pool& pool) {
    if (pool.id() != id) return;
    pool.for_each_block([&](const Block& block) {
      if (block.allocated()) entries.push_back({block.range(), block.requested});
    });
  });
  return entries;
}

Checkpoint::Checkpoint(Heap& heap, PoolId pool) : pool_(pool), entries_(entries_of(heap, pool)) {
  heap.private_pools().change_traits(pool, [](PoolTraits& traits) { traits.recycled = true; });
}

std::vector<Address> Checkpoint::live_now(Heap& heap, PoolId pool) {
  std::vector<Address> addresses;
  for (const Entry& entry : entries_of(heap, pool)) addresses.push_back(entry.range.start);
  return addresses;
}

// Graphs of several regions may share a pool. A sleeping block can't be allocated again.
void Checkpoint::require_entries_awake(Heap& heap) const {
  heap.for_each_pool([&](const Pool& pool) {
    if (pool.id() != pool_ || pool.sleeping_bytes() == 0) return;
    for (const Entry& entry : entries_) {
      const Block* block = pool.block_around(entry.range.start);
      if (block == nullptr || block->sleep == Sleep::kAwake) continue;
      const std::string tag = pool.parent().region().tag;
      throw std::runtime_error("this pool can't be restored while its tensors in region '" + tag +
                               "' are asleep. Call wake('" + tag + "') first.");
    }
  });
}

Checkpoint::Change Checkpoint::restore(Heap& heap) const {
  require_entries_awake(heap);
  Change change{live_now(heap, pool_), {}};
  for (const Address address : change.freed) {
    if (Heap::view(address).value().slot != kNoSlot) {
      throw std::runtime_error(
          "a tensor in this pool is shared with other processes, so the pool can't be restored "
          "under them. Share a clone() of it.");
    }
  }
  for (const Address address : change.freed) Heap::free(address);
  heap.wait_for_streams();
  for (const Entry& entry : entries_) {
    change.allocated.push_back(heap.allocate_at(entry.range, entry.requested));
  }
  return change;
}

}  // namespace ipcrc
