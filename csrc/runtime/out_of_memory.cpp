#include "runtime/out_of_memory.h"

#include <cmath>
#include <cstdio>

#include "heap/sleeping.h"

namespace ipcrc {
namespace {

// As the stock allocator's error has sizes.
std::string stock_size(size_t bytes) {
  if (bytes <= 1024) return std::to_string(bytes) + " bytes";
  const int shift = bytes <= kMiB ? 10 : bytes <= kGiB ? 20 : 30;
  char text[48];
  std::snprintf(text, sizeof(text), "%.2f %ciB", std::ldexp(static_cast<double>(bytes), -shift),
                "KMG"[shift / 10 - 1]);
  return text;
}

}  // namespace

OutOfMemory::OutOfMemory(Heap& heap, size_t requested, const std::string& limbo)
    : capacity(heap.driver().capacity()) {
  size_t live = 0, waiting = 0, cached = 0, graphs = 0, mem_pools = 0;
  heap.for_each_pool([&](const Pool& pool) {
    const bool mem_pool = heap.private_pools().traits(pool.id()).fixed;
    size_t& free = pool.id() == kDefaultPool ? cached : mem_pool ? mem_pools : graphs;
    reserved += pool.reserved() - pool.sleeping_bytes();
    pool.for_each_block([&](const Block& block) {
      if (block.sleep != Sleep::kAwake) return;
      if (block.allocated()) allocated += block.size;
      if (block.state == Block::State::kLive) live += block.size;
      if (block.usable() && !block.active()) free += block.size;
      if (block.state == Block::State::kDropped && !block.allocated()) waiting += block.size;
    });
  });

  // Programs parse the stock allocator's words, so the first sentences are those.
  const bool host = heap.driver().index() == Driver::kHostIndex;
  text_ = host ? "Out of shareable host memory." : "CUDA out of memory.";
  text_ += " Tried to allocate ";
  text_ += requested < size_t{1} << 60 ? stock_size(requested) : "more than 1EB memory";
  text_ += host ? ". The machine" : ". GPU " + std::to_string(heap.driver().index());
  text_ += " has a total capacity of " + stock_size(capacity.total) + " of which " +
           stock_size(capacity.free) + " is free. ";
  if (heap.supply().limit() < heap.supply().total()) {
    text_ += stock_size(heap.supply().limit()) + " allowed; ";
  }
  text_ += "Of the allocated memory " + stock_size(allocated) + " is allocated by PyTorch, and " +
           stock_size(reserved - allocated) + " is reserved by PyTorch but unallocated.";
  text_ += " This process has " + format_size(live) + " in live tensors, and " +
           format_size(cached) + " cached in pieces that can't be used or released.";
  const auto mention = [&](size_t bytes, const char* what) {
    if (bytes > 0) text_ += " " + format_size(bytes) + what;
  };
  mention(graphs, " is held by CUDA graphs for their replays: delete them to free it.");
  mention(mem_pools, " is free inside MemPools: delete them, or make them with use_on_oom=True.");
  mention(waiting, " waits for other streams.");
  for (const auto& [region, bytes] : sleeping_bytes_by_region(heap)) {
    text_ += std::string(" Region '") + region->tag + "' is asleep, and needs " +
             format_size(bytes) + " to wake.";
  }
  if (!limbo.empty()) text_ += " " + limbo;
}

}  // namespace ipcrc
