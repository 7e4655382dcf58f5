#include "kv/records.h"

#include <endian.h>

#include <array>
#include <cstring>

#include "kv/paging.h"

namespace ipcrc::kv {
namespace {

// A sparse record is rewritten whole, so it must stay small. With more than the first share of its
// block it is folded into the dense record, and with more than the second it becomes one.
constexpr size_t kFoldDivisor = 8, kDenseDivisor = 2;
// Fewer bytes than this are read through the map with no system call. LMDB keeps no larger value
// inside a leaf, whatever its size of page.
constexpr size_t kLargeBytes = 16 << 10;

// The block's number is big-endian, so that keys sort as rows do.
using EncodedKey = std::array<std::byte, 9>;

EncodedKey encode(Kind kind, size_t block) {
  EncodedKey key{static_cast<std::byte>(kind)};
  const uint64_t number = htobe64(block);
  std::memcpy(&key[1], &number, sizeof(number));
  return key;
}

void prefetch_if_large(const std::byte* data, size_t size) {
  if (data != nullptr && size > kLargeBytes) prefetch({data, size});
}

}  // namespace

// Rows, and then the slot in the block of each. The slots rise, and may be unaligned.
class Records::Sparse {
 public:
  Sparse() = default;
  Sparse(Bytes value, size_t row_bytes)
      : value_(value),
        row_bytes_(row_bytes),
        count_(value.size() / (row_bytes + sizeof(uint16_t))) {}

  size_t count() const { return count_; }
  const std::byte* row(size_t index) const { return value_.data() + index * row_bytes_; }
  void prefetch() const { prefetch_if_large(value_.data(), value_.size()); }

  uint16_t slot(size_t index) const {
    uint16_t found;
    std::memcpy(&found, row(count_) + index * sizeof(found), sizeof(found));
    return found;
  }

  size_t count_below(size_t wanted) const {
    size_t low = 0;
    for (size_t high = count_; low < high;) {
      const size_t middle = (low + high) / 2;
      slot(middle) < wanted ? low = middle + 1 : high = middle;
    }
    return low;
  }

 private:
  Bytes value_;
  size_t row_bytes_ = 0, count_ = 0;
};

const std::byte* Records::find_row(size_t row) {
  const size_t block = row / layout_.block_rows, slot = row % layout_.block_rows;
  const Sparse some = sparse(block);
  if (const size_t index = some.count_below(slot);
      index < some.count() && some.slot(index) == slot) {
    return some.row(index);
  }
  const std::byte* all = dense(block);
  return all != nullptr ? all + slot * layout_.row_bytes : nullptr;
}

void Records::read_range(Range rows, std::byte* out) {
  const size_t size = layout_.row_bytes;
  const Range blocks = layout_.blocks_of(rows);
  for (size_t block = blocks.start; block < blocks.end(); ++block) {
    const Range part = overlap(rows, layout_.rows_of_block(block));
    const size_t first = part.start % layout_.block_rows, bytes = part.size * size;
    const Sparse some = sparse(block);
    if (bytes > kLargeBytes) some.prefetch();
    std::byte* to = out + (part.start - rows.start) * size;
    const std::byte* all = dense(block);
    if (all == nullptr) {
      std::memset(to, 0, bytes);
    } else if (bytes > kLargeBytes) {
      txn_.copy({all + first * size, bytes}, to);
    } else {
      std::memcpy(to, all + first * size, bytes);
    }
    for (size_t index = some.count_below(first); index < some.count(); ++index) {
      const size_t place = some.slot(index) - first;
      if (place >= part.size) break;
      std::memcpy(to + place * size, some.row(index), size);
    }
  }
}

void Records::write_range(Range rows, const std::byte* data) {
  const Range blocks = layout_.blocks_of(rows);
  for (size_t block = blocks.start; block < blocks.end(); ++block) {
    const Range part = overlap(rows, layout_.rows_of_block(block));
    const Piece piece{part, data + (part.start - rows.start) * layout_.row_bytes};
    write_pieces({&piece, 1});
  }
}

void Records::write_pieces(std::span<const Piece> pieces) {
  const size_t size = layout_.row_bytes, block = pieces[0].rows.start / layout_.block_rows;
  if (pieces[0].rows.size == layout_.block_rows) return put_dense(block, pieces[0].data);

  const Sparse old = sparse(block);
  old.prefetch();
  rows_.clear();
  slots_.clear();
  size_t kept_from = 0;
  for (const auto& [rows, data] : pieces) {
    const size_t first = rows.start % layout_.block_rows;
    gather(old, kept_from, old.count_below(first));
    rows_.insert(rows_.end(), data, data + rows.size * size);
    for (size_t slot = first; slot < first + rows.size; ++slot) slots_.push_back(slot);
    kept_from = old.count_below(first + rows.size);
  }
  gather(old, kept_from, old.count());

  const size_t count = slots_.size();
  if (count == layout_.block_rows) return put_dense(block, rows_.data());
  const std::byte* under = count * kFoldDivisor > layout_.block_rows ? dense(block) : nullptr;
  if (under == nullptr && count * kDenseDivisor <= layout_.block_rows) return put_gathered(block);
  std::byte* all = start_block(under);
  for (size_t index = 0; index < count; ++index) {
    if (slots_[index] >= layout_.block_rows) txn_.environment().throw_damaged("has a bad slot");
    std::memcpy(all + slots_[index] * size, &rows_[index * size], size);
  }
  put_dense(block, all);
}

void Records::erase(Range rows) {
  const size_t block = rows.start / layout_.block_rows, first = rows.start % layout_.block_rows;
  if (rows.size == layout_.block_rows) {
    txn_.remove(encode(Kind::kDense, block));
    return txn_.remove(encode(Kind::kSparse, block));
  }
  if (const std::byte* under = dense(block)) {
    std::memset(start_block(under) + first * layout_.row_bytes, 0, rows.size * layout_.row_bytes);
    txn_.put(encode(Kind::kDense, block), block_);
  }
  const Sparse old = sparse(block);
  rows_.clear();
  slots_.clear();
  gather(old, 0, old.count_below(first));
  gather(old, old.count_below(first + rows.size), old.count());
  if (slots_.empty()) return txn_.remove(encode(Kind::kSparse, block));
  if (slots_.size() < old.count()) put_gathered(block);
}

std::vector<RecordKey> Records::list(Range blocks, RecordKey first, size_t limit) const {
  std::vector<RecordKey> found;
  for (const Kind kind : {Kind::kDense, Kind::kSparse}) {
    if (kind < first.kind) continue;
    txn_.scan_keys(encode(kind, kind == first.kind ? first.block : blocks.start), [&](Bytes key) {
      if (key.size() != sizeof(EncodedKey)) txn_.environment().throw_damaged("has a foreign key");
      uint64_t number;
      std::memcpy(&number, &key[1], sizeof(number));
      const RecordKey next{static_cast<Kind>(key[0]), be64toh(number)};
      if (next.kind != kind || next.block >= blocks.end() || found.size() == limit) return false;
      found.push_back(next);
      return true;
    });
  }
  return found;
}

void Records::append_runs(RecordKey key, Range rows, size_t gap, std::vector<Range>& runs) {
  const Range all = layout_.rows_of_block(key.block);
  if (key.kind == Kind::kDense) return append_run(runs, overlap(rows, all), gap);
  const Sparse some = sparse(key.block);
  for (size_t index = 0; index < some.count(); ++index) {
    const Range row{all.start + some.slot(index), 1};
    if (rows.contains(row)) append_run(runs, row, gap);
  }
}

const std::byte* Records::dense(size_t block) const {
  const std::optional<Bytes> value = txn_.get(encode(Kind::kDense, block));
  if (!value) return nullptr;
  if (value->size() != layout_.block_bytes()) {
    txn_.environment().throw_damaged("has a record whose size disagrees with table.json");
  }
  return value->data();
}

Records::Sparse Records::sparse(size_t block) {
  if (!has_sparse_) {
    has_sparse_ = false;
    txn_.scan_keys(encode(Kind::kSparse, 0), [&](Bytes) {
      has_sparse_ = true;
      return false;
    });
  }
  const auto value = *has_sparse_ ? txn_.get(encode(Kind::kSparse, block)) : std::nullopt;
  if (!value) return {};
  const Sparse found(*value, layout_.row_bytes);
  if (found.count() > layout_.block_rows ||
      value->size() != found.count() * (layout_.row_bytes + sizeof(uint16_t))) {
    txn_.environment().throw_damaged("has a record whose size disagrees with table.json");
  }
  return found;
}

void Records::put_dense(size_t block, const std::byte* rows) {
  txn_.put(encode(Kind::kDense, block), {rows, layout_.block_bytes()});
  txn_.remove(encode(Kind::kSparse, block));
}

void Records::put_gathered(size_t block) {
  const Bytes slots = std::as_bytes(std::span(slots_));
  rows_.insert(rows_.end(), slots.begin(), slots.end());
  txn_.put(encode(Kind::kSparse, block), rows_);
  has_sparse_ = true;
}

void Records::gather(const Sparse& from, size_t begin, size_t end) {
  if (begin >= end) return;
  rows_.insert(rows_.end(), from.row(begin), from.row(end));
  for (size_t index = begin; index < end; ++index) slots_.push_back(from.slot(index));
}

// Fills `block_` with a dense record, or with zeros if there is none.
std::byte* Records::start_block(const std::byte* dense) {
  const size_t bytes = layout_.block_bytes();
  prefetch_if_large(dense, bytes);
  dense != nullptr ? block_.assign(dense, dense + bytes) : block_.assign(bytes, std::byte{0});
  return block_.data();
}

void append_run(std::vector<Range>& runs, Range run, size_t gap) {
  if (!runs.empty() && run.start >= runs.back().start && run.start < runs.back().end() + gap) {
    runs.back() = hull(runs.back(), run);
  } else {
    runs.push_back(run);
  }
}

}  // namespace ipcrc::kv
