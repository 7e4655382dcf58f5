// Finds a free block that fits, in constant time (two-level segregated fit).
//
// A size's first level is its power of two, and its second is one of 32 equal steps above that.
// Each pair has a list, and two bitmaps say which lists have anything in them.
#pragma once

#include <array>

#include "heap/block.h"

namespace ipcrc {

class FreeLists {
 public:
  static constexpr size_t kLargestSize = size_t{1} << 44;

  void insert(Block& block);
  void remove(Block& block);

  // May overlook a block that is less than one step larger than `size`.
  Block* find(size_t size) const;
  // Overlooks nothing, and takes time in proportion to one list.
  Block* find_thoroughly(size_t size) const;
  // The smallest that fits, and of those the lowest, among the first `most_looks` of its list.
  Block* find_best(size_t size, size_t most_looks) const;

  size_t largest() const;

  // Calls `visit` with every block of at least `size`, and perhaps some that are a step smaller.
  template <class Visit>
  void for_each_from(size_t size, Visit visit) const {
    for (unsigned list = list_of(size); list < heads_.size() && levels_ >> (list / kSteps);
         ++list) {
      for (Block* block = heads_[list]; block != nullptr; block = block->next) visit(*block);
    }
  }

 private:
  static constexpr unsigned kStepBits = 5;
  static constexpr unsigned kSteps = 1 << kStepBits;
  static constexpr unsigned kLevels = 32;

  static unsigned list_of(size_t size);
  Block* find(size_t size, size_t most_looks) const;

  uint32_t levels_ = 0;
  std::array<uint32_t, kLevels> steps_{};
  std::array<Block*, kLevels * kSteps> heads_{};
};

}  // namespace ipcrc
