#include "kv/call.h"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <stdexcept>

#include "kv/paging.h"
#include "os/interrupt.h"

namespace ipcrc::kv {
namespace {

constexpr size_t kBatchBytes = 64 * kMiB, kBatchItems = 1 << 15;
// A helper costs tens of microseconds, and so pays from about this much work on.
constexpr size_t kBytesPerThread = kMiB, kReadsPerThread = 4096, kWritesPerThread = 128;
// The pages that a transaction frees can be reused only by the next but one, so a large one grows
// the file. LMDB also copies what is written twice, and this much stays in a core's cache.
constexpr size_t kBytesPerTransaction = 512 << 10, kBlocksPerScatter = 32;
constexpr size_t kRecordsPerSweep = 1024;

template <class Work>
void in_batches(size_t count, size_t item_bytes, Work work) {
  const size_t step = std::clamp<size_t>(kBatchBytes / item_bytes, 1, kBatchItems);
  for (size_t start = 0; start < count; start += step) {
    if (start > 0) check_for_interrupt();
    work(Range{start, std::min(step, count - start)});
  }
}

template <class Function>
std::vector<uint32_t> tabulate(Range numbers, Function function) {
  std::vector<uint32_t> results(numbers.size);
  for (size_t n = 0; n < numbers.size; ++n) results[n] = function(numbers.start + n);
  return results;
}

struct Share {
  size_t shard;
  std::span<const uint32_t> items;
  bool is_done = false;
};

// A counting sort. The shares point into `order`.
std::vector<Share> split_by_shard(std::span<const uint32_t> shard_of_item, size_t shards,
                                  std::vector<uint32_t>& order) {
  std::vector<uint32_t> starts(shards + 1);
  for (const uint32_t shard : shard_of_item) ++starts[shard + 1];
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  order.resize(shard_of_item.size());
  std::vector<Share> shares;
  for (size_t shard = 0; shard < shards; ++shard) {
    const size_t count = starts[shard + 1] - starts[shard];
    if (count > 0) shares.push_back({shard, {&order[starts[shard]], count}});
  }
  for (uint32_t item = 0; item < order.size(); ++item) order[starts[shard_of_item[item]]++] = item;
  return shares;
}

}  // namespace

void Call::read_range(Range rows, std::byte* out) {
  for_each_stripe(rows, Access::kRead, [&](Records& records, Range part) {
    records.read_range(part, out + (part.start - rows.start) * layout_.row_bytes);
  });
}

void Call::write_range(Range rows, const std::byte* data) {
  for_each_stripe(rows, Access::kWrite, [&](Records& records, Range part) {
    records.write_range(part, data + (part.start - rows.start) * layout_.row_bytes);
  });
}

void Call::read_rows(std::span<const int64_t> ids, std::byte* out) {
  // A copy, which no other thread of the program can change.
  std::vector<size_t> rows(ids.size());
  std::ranges::transform(ids, rows.begin(), [&](int64_t id) { return checked_id(id); });
  const size_t size = layout_.row_bytes;
  in_batches(rows.size(), size, [&](Range batch) {
    const auto shards = tabulate(batch, [&](size_t n) { return layout_.shard_of(rows[n]); });
    const size_t threads =
        std::max(batch.size / kReadsPerThread, batch.size * size / kBytesPerThread);
    for_each_shard(shards, Access::kRead, threads, [&](size_t shard, auto items) {
      store_->transact(shard, Access::kRead, [&](Transaction& txn) {
        Records records(txn, layout_);
        std::vector<const std::byte*> sources(items.size());
        for (size_t n = 0; n < items.size(); ++n) {
          sources[n] = records.find_row(rows[batch.start + items[n]]);
        }
        copy_rows(sources, items, out + batch.start * size);
      });
    });
  });
}

// Asking for a page costs more than copying a row that is in memory. So rows are simply copied
// until one has had to wait for the disk, and then all the rest are asked for at once.
void Call::copy_rows(std::span<const std::byte* const> sources, std::span<const uint32_t> places,
                     std::byte* out) {
  constexpr size_t kRowsPerLook = 8, kRowsAhead = 32, kLargeRow = 16 << 10;
  const size_t size = layout_.row_bytes;
  bool has_asked = false;
  for (size_t n = 0; n < sources.size(); ++n) {
    const auto rest = sources.subspan(n);
    if (!has_asked && n % kRowsPerLook == 0 && (size >= kLargeRow || crew_.is_cold())) {
      for (const std::byte* source : rest) {
        if (source != nullptr) prefetch({source, size});
      }
      has_asked = true;
    }
    if (n % kRowsAhead == 0) {
      // Back to back, these rows' misses of the TLB and of the caches overlap. It never faults.
      for (const std::byte* source : rest.first(std::min(rest.size(), kRowsAhead))) {
        __builtin_prefetch(source);
      }
    }
    std::byte* to = out + places[n] * size;
    sources[n] != nullptr ? std::memcpy(to, sources[n], size) : std::memset(to, 0, size);
  }
}

void Call::write_rows(std::span<const int64_t> ids, const std::byte* data) {
  write_pieces(pieces_of(ids, data));
}

void Call::replace(Range rows, std::span<const int64_t> ids, const std::byte* data) {
  std::vector<Piece> pieces = pieces_of(ids, data);
  const auto first_from = [&](size_t row) {
    return std::ranges::partition_point(pieces, [&](const Piece& p) { return p.rows.start < row; });
  };
  // A stored block is erased and written in one transaction, so that no row is zeros in between.
  std::vector<uint8_t> is_written(pieces.size());
  for_each_record(rows, Access::kWrite, [&](size_t, Records& records, RecordKey key) {
    const Range part = overlap(rows, layout_.rows_of_block(key.block));
    const std::span<const Piece> its(first_from(part.start), first_from(part.end()));
    records.erase(part);
    if (its.empty()) return;
    records.write_pieces(its);
    std::fill_n(&is_written[its.data() - pieces.data()], its.size(), true);
  });
  std::vector<Piece> rest;
  for (size_t n = 0; n < pieces.size(); ++n) {
    if (!is_written[n]) rest.push_back(pieces[n]);
  }
  write_pieces(rest);
}

// One for each row, rising.
std::vector<Piece> Call::pieces_of(std::span<const int64_t> ids, const std::byte* data) const {
  const size_t size = layout_.row_bytes;
  std::vector<Piece> pieces(ids.size());
  for (size_t n = 0; n < ids.size(); ++n) pieces[n] = {{checked_id(ids[n]), 1}, data + n * size};
  // Only the last of repeated ids is written, so that no reader or kill can find another.
  std::ranges::sort(pieces, [](const Piece& a, const Piece& b) {
    return a.rows.start != b.rows.start ? a.rows.start < b.rows.start : a.data > b.data;
  });
  pieces.erase(std::ranges::unique(pieces, {}, &Piece::rows).begin(), pieces.end());
  return pieces;
}

void Call::write_pieces(std::span<const Piece> pieces) {
  const size_t size = layout_.row_bytes;
  in_batches(pieces.size(), size, [&](Range batch) {
    // Where each block's pieces start, and where the last one's end.
    std::vector<size_t> starts;
    for (size_t n = batch.start, block_end = 0; n < batch.end(); ++n) {
      if (pieces[n].rows.start < block_end) continue;
      block_end = layout_.rows_of_block(pieces[n].rows.start / layout_.block_rows).end();
      starts.push_back(n);
    }
    const auto shards = tabulate({0, starts.size()}, [&](size_t n) {
      return layout_.shard_of(pieces[starts[n]].rows.start);
    });
    starts.push_back(batch.end());
    const size_t threads =
        std::max(shards.size() / kWritesPerThread, batch.size * size / kBytesPerThread);
    for_each_shard(shards, Access::kWrite, threads, [&](size_t shard, auto blocks) {
      while (!blocks.empty()) {
        const auto some = blocks.first(std::min(blocks.size(), kBlocksPerScatter));
        store_->transact(shard, Access::kWrite, [&](Transaction& txn) {
          Records records(txn, layout_);
          for (const uint32_t n : some) {
            records.write_pieces({&pieces[starts[n]], starts[n + 1] - starts[n]});
          }
        });
        blocks = blocks.subspan(some.size());
      }
    });
  });
}

std::vector<Range> Call::stored_runs(Range rows, size_t gap) {
  std::vector<std::vector<Range>> by_shard(layout_.shards);
  for_each_record(rows, Access::kRead, [&](size_t shard, Records& records, RecordKey key) {
    records.append_runs(key, rows, gap, by_shard[shard]);
  });
  std::vector<Range> all, joined;
  for (auto& some : by_shard) std::ranges::copy(std::exchange(some, {}), std::back_inserter(all));
  std::ranges::sort(all);
  for (const Range run : all) append_run(joined, run, gap);
  return joined;
}

size_t Call::count_commits() {
  std::vector<size_t> counts(layout_.shards);
  const auto shards = tabulate({0, layout_.shards}, std::identity());
  for_each_shard(shards, Access::kRead, 1, [&](size_t shard, auto) {
    store_->transact(shard, Access::kRead, [&](Transaction& txn) { counts[shard] = txn.number(); });
  });
  return std::reduce(counts.begin(), counts.end());
}

void Call::for_each_shard(std::span<const uint32_t> shard_of_item, Access access, size_t threads,
                          const ShardWork& work) {
  std::vector<uint32_t> order;
  std::vector<Share> shares = split_by_shard(shard_of_item, layout_.shards, order);
  {
    const bool may_lock_all = access == Access::kRead && shares.size() > 1;
    const Locks::Held all = may_lock_all ? locks_.try_lock_all_shards() : Locks::Held();
    // Helpers never wait for a lock, since Ctrl-C could not end their waits.
    crew_.for_each(shares.size(), threads, [&](size_t n) {
      Share& share = shares[n];
      const Locks::Held own = all ? Locks::Held() : locks_.try_lock_shard(share.shard, access);
      if (!all && !own) return;
      try {
        work(share.shard, share.items);
        share.is_done = true;
      } catch (const FileError& error) {
        // There may be room for this shard once the helpers have finished with theirs.
        if (!error.is_shortage()) throw;
      }
    });
  }
  for (const Share& share : shares) {
    if (share.is_done) continue;
    const Locks::Held own = locks_.lock_shard(share.shard, access);
    work(share.shard, share.items);
  }
}

// `work` is given whole blocks of one stripe, but at the ends of `rows`.
void Call::for_each_stripe(Range rows, Access access,
                           const std::function<void(Records&, Range)>& work) {
  check_bounds(rows);
  const Range stripes = layout_.stripes_of(rows);
  const size_t threads = rows.size * layout_.row_bytes / kBytesPerThread;
  const size_t step = round_up(layout_.rows_in(kBytesPerTransaction), layout_.block_rows);
  in_batches(stripes.size, layout_.stripe_blocks * layout_.block_bytes(), [&](Range batch) {
    const auto part = [&](size_t n) {
      return overlap(rows, layout_.rows_of_stripe(stripes.start + n));
    };
    const auto shards = tabulate(batch, [&](size_t n) { return layout_.shard_of(part(n).start); });
    for_each_shard(shards, access, threads, [&](size_t shard, auto items) {
      for (const uint32_t n : items) {
        const Range whole = part(batch.start + n);
        for (size_t at = whole.start - whole.start % step; at < whole.end(); at += step) {
          store_->transact(shard, access, [&](Transaction& txn) {
            Records records(txn, layout_);
            work(records, overlap(whole, {at, step}));
          });
        }
      }
    });
  });
}

// Each shard's records are visited in their order. One may be visited twice.
void Call::for_each_record(Range rows, Access access,
                           const std::function<void(size_t, Records&, RecordKey)>& work) {
  check_bounds(rows);
  const Range blocks = layout_.blocks_of(rows);
  Range stripes = layout_.stripes_of(rows);
  // So many stripes include a whole round of the shards.
  stripes.size = std::min(stripes.size, 2 * layout_.shards);
  auto shards = tabulate(
      stripes, [&](size_t n) { return layout_.shard_of(layout_.rows_of_stripe(n).start); });
  std::vector<std::optional<RecordKey>> next(layout_.shards, RecordKey{Kind::kDense, blocks.start});
  while (!shards.empty()) {
    for_each_shard(shards, access, 1, [&](size_t shard, auto) {
      std::vector<RecordKey> keys;
      store_->transact(shard, access, [&](Transaction& txn) {
        Records records(txn, layout_);
        keys = records.list(blocks, *next[shard], kRecordsPerSweep);
        for (const RecordKey key : keys) work(shard, records, key);
      });
      next[shard].reset();
      if (keys.size() == kRecordsPerSweep) next[shard] = {keys.back().kind, keys.back().block + 1};
    });
    std::erase_if(shards, [&](uint32_t shard) { return !next[shard]; });
    if (!shards.empty()) check_for_interrupt();
  }
}

void Call::check_bounds(Range rows) const {
  if (!Range{0, layout_.rows}.contains(rows)) throw std::out_of_range("rows are out of bounds.");
}

size_t Call::checked_id(int64_t id) const {
  if (static_cast<size_t>(id) < layout_.rows) return id;
  throw std::out_of_range("id " + std::to_string(id) + " is out of bounds for a table of " +
                          std::to_string(layout_.rows) + " rows. Ids count from 0.");
}

}  // namespace ipcrc::kv
