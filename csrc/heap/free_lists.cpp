#include "heap/free_lists.h"

#include <algorithm>
#include <bit>

namespace ipcrc {

unsigned FreeLists::list_of(size_t size) {
  // Below kSteps units, each size has a list of its own.
  const size_t units = size / kBlockAlignment;
  const unsigned shift = std::bit_width(units | kSteps) - 1 - kStepBits;
  return shift * kSteps + (units >> shift);
}

void FreeLists::insert(Block& block) {
  const unsigned list = list_of(block.size);
  block.push_onto(heads_[list]);
  steps_[list / kSteps] |= 1u << (list % kSteps);
  levels_ |= 1u << (list / kSteps);
}

void FreeLists::remove(Block& block) {
  const unsigned list = list_of(block.size);
  block.unlink();
  const uint32_t steps = steps_[list / kSteps] &=
      ~(uint32_t{heads_[list] == nullptr} << (list % kSteps));
  levels_ &= ~(uint32_t{steps == 0} << (list / kSteps));
}

Block* FreeLists::find(size_t size) const {
  // The list of the request's own size may hold smaller blocks too. Programs ask for the same sizes
  // again, so its first few are worth checking.
  return find(size, 4);
}

Block* FreeLists::find_thoroughly(size_t size) const {
  return find(size, SIZE_MAX);
}

Block* FreeLists::find_best(size_t size, size_t most_looks) const {
  Block* best = find(size, most_looks);
  for (Block* other = best; other != nullptr && most_looks-- > 0; other = other->next) {
    if (other->size >= size &&
        std::pair(other->size, other->address) < std::pair(best->size, best->address)) {
      best = other;
    }
  }
  return best;
}

Block* FreeLists::find(size_t size, size_t most_looks) const {
  const unsigned list = list_of(size);
  for (Block* block = heads_[list]; block != nullptr && most_looks-- > 0; block = block->next) {
    if (block->size >= size) return block;
  }
  // Anything in a later list fits.
  unsigned level = list / kSteps;
  uint32_t steps = steps_[level] & (~1u << (list % kSteps));
  if (steps == 0) {
    const uint32_t levels = levels_ & (~1u << level);
    if (levels == 0) return nullptr;
    level = std::countr_zero(levels);
    steps = steps_[level];
  }
  return heads_[level * kSteps + std::countr_zero(steps)];
}

size_t FreeLists::largest() const {
  if (levels_ == 0) return 0;
  const unsigned level = std::bit_width(levels_) - 1;
  const unsigned list = level * kSteps + std::bit_width(steps_[level]) - 1;
  size_t size = 0;
  for (const Block* block = heads_[list]; block != nullptr; block = block->next) {
    size = std::max(size, block->size);
  }
  return size;
}

}  // namespace ipcrc
