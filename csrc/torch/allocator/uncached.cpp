#include "torch/allocator/uncached.h"

#include <c10/cuda/CUDAException.h>

#include <unordered_set>

#include "os/mutex.h"

namespace ipcrc {
namespace {

struct UncachedBlocks {
  LeafMutex mutex;
  std::unordered_set<void*> live;
};

UncachedBlocks& uncached_blocks() {
  static UncachedBlocks* const blocks = new UncachedBlocks;
  return *blocks;
}

}  // namespace

void* allocate_uncached(size_t size) {
  void* block = nullptr;
  C10_CUDA_CHECK(cudaMalloc(&block, size));
  std::lock_guard lock(uncached_blocks().mutex);
  if (block != nullptr) uncached_blocks().live.insert(block);
  return block;
}

bool free_if_uncached(void* pointer) noexcept {
  std::unique_lock lock(uncached_blocks().mutex);
  if (uncached_blocks().live.erase(pointer) == 0) return false;
  lock.unlock();
  cudaFree(pointer);
  return true;
}

}  // namespace ipcrc
