#include "heap/out_of_memory.h"

#include "heap/heap.h"

namespace ipcrc {

OutOfMemory::OutOfMemory(Heap& heap, size_t requested, const std::string& limbo)
    : capacity(heap.driver().capacity()) {
  size_t live = 0, waiting = 0, cached = 0, graphs = 0, mem_pools = 0;
  heap.for_each_pool([&](const Pool& pool) {
    const bool mem_pool = heap.private_pools().traits(pool.id()).fixed;
    size_t& free = pool.id() == kDefaultPool ? cached : mem_pool ? mem_pools : graphs;
    reserved += pool.reserved();
    pool.for_each_block([&](const Block& block) {
      if (block.allocated()) allocated += block.size;
      if (block.state == Block::State::kLive) live += block.size;
      if (block.usable() && !block.active()) free += block.size;
      if (block.state == Block::State::kDropped && !block.allocated()) waiting += block.size;
    });
  });

  // Programs that retry with a smaller batch look for the first four words.
  const bool host = heap.driver().index() == Driver::kHostIndex;
  text_ = host ? "Out of shareable host memory." : "CUDA out of memory.";
  text_ += " Tried to allocate " + format_size(requested) + ". ";
  text_ += host ? "The machine" : "GPU " + std::to_string(heap.driver().index());
  text_ += " has " + format_size(capacity.total) + ", of which " + format_size(capacity.free) +
           " is free.";
  if (heap.supply().limit() < heap.supply().total()) {
    text_ += " The memory fraction allows this process " + format_size(heap.supply().limit()) + ".";
  }
  text_ += " It has " + format_size(live) + " in live tensors, and " + format_size(cached) +
           " cached in pieces that can't be used or released.";
  const auto mention = [&](size_t bytes, const char* what) {
    if (bytes > 0) text_ += " " + format_size(bytes) + what;
  };
  mention(graphs, " is held by CUDA graphs for their replays: delete them to free it.");
  mention(mem_pools, " is free inside MemPools: delete them, or make them with use_on_oom=True.");
  mention(waiting, " waits for other streams.");
  if (!limbo.empty()) text_ += " " + limbo;
}

}  // namespace ipcrc
