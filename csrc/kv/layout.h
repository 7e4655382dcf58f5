// Where each row is stored: rows make blocks, and stripes of blocks go round the shards.
// docs/kv_tensor.md has the format.
#pragma once

#include <cstddef>

#include "os/units.h"

namespace ipcrc::kv {

struct Layout {
  size_t rows, row_bytes, shards, block_rows, stripe_blocks;

  size_t block_bytes() const { return block_rows * row_bytes; }
  size_t stripe_rows() const { return block_rows * stripe_blocks; }
  size_t rows_in(size_t bytes) const { return std::max<size_t>(bytes / row_bytes, 1); }

  size_t shard_of(size_t row) const {
    // Each round of the shards starts one further on. Or threads that take equal parts of a table
    // would often all start at one shard.
    const size_t stripe = row / stripe_rows();
    return (stripe + stripe / shards) % shards;
  }

  Range rows_of_block(size_t block) const { return {block * block_rows, block_rows}; }
  Range rows_of_stripe(size_t stripe) const { return {stripe * stripe_rows(), stripe_rows()}; }
  Range blocks_of(Range some) const { return groups_of(some, block_rows); }
  Range stripes_of(Range some) const { return groups_of(some, stripe_rows()); }

 private:
  static Range groups_of(Range some, size_t group_rows) {
    const size_t first = some.start / group_rows;
    return {first, some.size == 0 ? 0 : (some.end() - 1) / group_rows + 1 - first};
  }
};

}  // namespace ipcrc::kv
