// The blocks that are in use, by their first address: a hash table chained through the records.
#pragma once

#include <utility>
#include <vector>

#include "heap/block.h"

namespace ipcrc {

class BlockIndex {
 public:
  // Makes sure that the next insert() needs no memory.
  void make_room() {
    // Sparse, so that a look-up rarely takes a second step.
    if (count_ * 4 >= buckets_.size()) [[unlikely]] {
      grow();
    }
  }

  void insert(Block& block) {
    link(block);
    ++count_;
  }

  void remove(Block& block) {
    block.unlink();
    --count_;
  }

  Block* find(Address address) const {
    Block* block = buckets_[bucket_of(address)];
    while (block != nullptr && block->address != address) block = block->next;
    return block;
  }

 private:
  static constexpr unsigned kFirstBits = 7;
  static constexpr size_t kStretch = kBlockAlignment << kFirstBits;

  // Stretches of addresses are scattered by Fibonacci hashing. Within one, neighbours get
  // neighbouring buckets: among millions of blocks, each would otherwise miss the cache.
  size_t bucket_of(Address address) const {
    const size_t first = (address / kStretch * 0x9e3779b97f4a7c15) >> (64 - bits_);
    return first ^ (address % kStretch / kBlockAlignment);
  }

  void link(Block& block) { block.push_onto(buckets_[bucket_of(block.address)]); }

  [[gnu::noinline]] void grow() {
    const auto old = std::exchange(buckets_, std::vector<Block*>(buckets_.size() * 2));
    ++bits_;
    for (Block* block : old) {
      while (block != nullptr) link(*std::exchange(block, block->next));
    }
  }

  unsigned bits_ = kFirstBits;
  size_t count_ = 0;
  std::vector<Block*> buckets_ = std::vector<Block*>(size_t{1} << kFirstBits);
};

}  // namespace ipcrc
