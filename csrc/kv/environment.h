// One shard's file as LMDB has it open, and a transaction on that.
//
// LMDB runs without locks of its own. Whoever has a transaction has the shard's lock (kv/locks.h).
#pragma once

#include <atomic>
#include <cstddef>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "kv/lmdb_api.h"
#include "os/mutex.h"

namespace ipcrc::kv {

using Bytes = std::span<const std::byte>;

enum class Access { kRead, kWrite };

// Thrown when this process or another has grown a file past the end of its map.
struct Outgrown {};

// Every call here may throw FileError.
class Environment {
 public:
  // Creates the file if it is missing or empty.
  Environment(std::string path, size_t map_size, Access access);

  Access access() const { return access_; }
  [[noreturn]] void throw_damaged(std::string damage) const;

  // For a forked child, which never destroys this. If a thread that the child lacks was writing,
  // LMDB's records are half changed, and the file stays open.
  void close_after_fork() noexcept;

 private:
  friend class Transaction;

  void check(int result) const;
  // Reading a map past the end of its file is SIGBUS, so each transaction begins with this.
  // Returns the number of pages that may be read.
  size_t check_length(Access access);

  const std::string path_;
  const Access access_;
  std::unique_ptr<mdb::Env, void (*)(mdb::Env*)> env_;
  int file_ = -1;
  size_t page_size_ = 0;
  // LMDB does not say where its map is, so this is null until a large value has shown it. Relaxed:
  // all threads store the same.
  std::atomic<const std::byte*> map_ = nullptr;
  // Sequentially consistent, so that a fork finds it set for as long as LMDB is changing anything.
  std::atomic<bool> is_writing_ = false;

  LeafMutex mutex_;
  // The last transaction and length at which the file was short, and sound all the same.
  std::pair<size_t, size_t> excused_;
};

// What it returns points into the map or into LMDB's buffers, and lasts until its next change.
class Transaction {
 public:
  Transaction(Environment& environment, Access access);
  Transaction(const Transaction&) = delete;
  // Aborts, unless it has committed.
  ~Transaction() { end(); }

  const Environment& environment() const { return environment_; }
  // Of one that reads: how many commits the shard has had.
  size_t number() const { return mdb::api.txn_id(txn_); }

  // In a transaction that reads, it touches no page of a large value.
  std::optional<Bytes> get(Bytes key) const;
  // Copies a part of a large value from the file, in a transaction that reads. That spares the
  // faults of reading the map, and lets the kernel read ahead.
  void copy(Bytes part, std::byte* out) const;

  void put(Bytes key, Bytes value);
  void remove(Bytes key);
  void commit();

  // Gives `visit` each key from `first` on, until it returns false. It may call nothing else here.
  template <class Visit>
  void scan_keys(Bytes first, Visit visit) const {
    mdb::Val key{first.size(), first.data()};
    for (auto op = mdb::kSetRange; found(mdb::api.cursor_get(cursor_, &key, nullptr, op));
         op = mdb::kNext) {
      if (!visit(bytes_of(key))) return;
    }
  }

 private:
  static Bytes bytes_of(mdb::Val val) {
    return {static_cast<const std::byte*>(val.data), val.size};
  }
  Bytes value_after(Bytes key) const;
  bool found(int result) const;
  void end() noexcept;

  Environment& environment_;
  const Access access_;
  const size_t pages_;
  mdb::Txn* txn_ = nullptr;
  mdb::Cursor* cursor_ = nullptr;
  mdb::Dbi database_ = 0;
};

}  // namespace ipcrc::kv
