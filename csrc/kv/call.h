// One call on a table: its reads and writes across the shards.
//
// Long work is done in batches, between which Ctrl-C can end it. A batch is split by shard, and the
// shards are shared among the call's threads.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "kv/crew.h"
#include "kv/locks.h"
#include "kv/records.h"
#include "kv/store.h"

namespace ipcrc::kv {

// Rows lie side by side in `out` and `data`. An id or range outside the table throws out_of_range.
class Call {
 public:
  explicit Call(std::shared_ptr<Store> store)
      : store_(std::move(store)), layout_(store_->folder().layout), locks_(*store_) {}

  const Store& store() const { return *store_; }
  // A call that writes first locks all its rows. That puts overlapping calls in one order.
  Locks& locks() { return locks_; }

  void read_range(Range rows, std::byte* out);
  void read_rows(std::span<const int64_t> ids, std::byte* out);
  // Rising runs, outside which none of these rows has been written. They are at least `gap` apart.
  std::vector<Range> stored_runs(Range rows, size_t gap);
  // Rises with every write, of any process.
  size_t count_commits();

  void write_range(Range rows, const std::byte* data);
  // Of repeated ids the last wins.
  void write_rows(std::span<const int64_t> ids, const std::byte* data);
  // As write_rows, for ids inside `rows`, all others of which are erased. It takes time for what is
  // stored, however long the range is.
  void replace(Range rows, std::span<const int64_t> ids, const std::byte* data);

 private:
  // Is given a locked shard, and the rising numbers of its items. It may be run twice.
  using ShardWork = std::function<void(size_t shard, std::span<const uint32_t> items)>;

  void for_each_shard(std::span<const uint32_t> shard_of_item, Access access, size_t threads,
                      const ShardWork& work);
  void for_each_stripe(Range rows, Access access, const std::function<void(Records&, Range)>& work);
  void for_each_record(Range rows, Access access,
                       const std::function<void(size_t shard, Records&, RecordKey)>& work);
  void copy_rows(std::span<const std::byte* const> sources, std::span<const uint32_t> places,
                 std::byte* out);
  std::vector<Piece> pieces_of(std::span<const int64_t> ids, const std::byte* data) const;
  void write_pieces(std::span<const Piece> pieces);
  void check_bounds(Range rows) const;
  size_t checked_id(int64_t id) const;

  const std::shared_ptr<Store> store_;
  const Layout& layout_;
  Locks locks_;
  Crew crew_;
};

}  // namespace ipcrc::kv
