// Rows as the records of one shard, inside one transaction.
//
// A block has up to two records. The dense one is all of its rows, with no header, so that it goes
// to LMDB straight from a tensor's memory. The sparse one is some of its rows, and overrides the
// dense one. So an unwritten row takes no disk, and a write of a few rows leaves their block alone.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "kv/environment.h"
#include "kv/layout.h"

namespace ipcrc::kv {

enum class Kind : char { kDense = 'd', kSparse = 's' };

// Records are stored in this order.
struct RecordKey {
  Kind kind;
  size_t block;
};

// Neighbouring rows of one block, and the bytes to store in them.
struct Piece {
  Range rows;
  const std::byte* data;
};

class Records {
 public:
  Records(Transaction& txn, const Layout& layout) : txn_(txn), layout_(layout) {}

  // Null for a row that was never written. No page of the row is touched.
  const std::byte* find_row(size_t row);
  void read_range(Range rows, std::byte* out);

  void write_range(Range rows, const std::byte* data);
  // The pieces are of one block, rise, and don't overlap.
  void write_pieces(std::span<const Piece> pieces);
  // The rows are of one block. They are zeroed in a dense record that has others.
  void erase(Range rows);

  // Up to `limit` of the stored records of these blocks, from `first` on.
  std::vector<RecordKey> list(Range blocks, RecordKey first, size_t limit) const;
  // Appends what a stored record has of these rows. Runs that are less than `gap` apart are joined.
  void append_runs(RecordKey key, Range rows, size_t gap, std::vector<Range>& runs);

 private:
  class Sparse;

  const std::byte* dense(size_t block) const;
  Sparse sparse(size_t block);
  void put_dense(size_t block, const std::byte* rows);
  void put_gathered(size_t block);
  void gather(const Sparse& from, size_t begin, size_t end);
  std::byte* start_block(const std::byte* dense);

  Transaction& txn_;
  const Layout& layout_;
  // Whether the shard may have a sparse record, once that has been looked up.
  std::optional<bool> has_sparse_;
  // A new record is put together here, since a change may move the old one.
  std::vector<std::byte> rows_, block_;
  std::vector<uint16_t> slots_;
};

// Appends a run, or joins it to the last if it starts in that or less than `gap` rows after it.
void append_run(std::vector<Range>& runs, Range run, size_t gap);

}  // namespace ipcrc::kv
