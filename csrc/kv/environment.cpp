#include "kv/environment.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstring>
#include <utility>

#include "kv/file_error.h"
#include "kv/free_pages.h"
#include "kv/lmdb_pages.h"

namespace ipcrc::kv {

Environment::Environment(std::string path, size_t map_size, Access access)
    : path_(std::move(path)), access_(access), env_(nullptr, mdb::api.env_close) {
  mdb::Env* env;
  check(mdb::api.env_create(&env));
  env_.reset(env);
  check(mdb::api.env_set_mapsize(env, map_size));
  // kNoSync: a commit is whole once it is in the page cache, whatever becomes of the process.
  // kNoLock: LMDB's table of readers keeps the entries of killed processes, can't tell those of two
  // containers apart, and meets a full disk as SIGBUS. So would writes through the map.
  // kNoReadahead: a row's neighbours are seldom wanted. Readers ask for their pages (kv/paging.h).
  const unsigned flags = mdb::kNoSubdir | mdb::kNoSync | mdb::kNoLock | mdb::kNoReadahead |
                         (access == Access::kRead ? mdb::kReadOnly : 0);
  check(mdb::api.env_open(env, path_.c_str(), flags, 0666));
  // The only one of LMDB's descriptors that it opens without this flag.
  check(mdb::api.env_get_fd(env, &file_));
  ::fcntl(file_, F_SETFD, FD_CLOEXEC);
  mdb::Stat stat;
  check(mdb::api.env_stat(env, &stat));
  page_size_ = stat.page_size;
}

void Environment::throw_damaged(std::string damage) const {
  throw FileError{0, path_, std::move(damage)};
}

void Environment::close_after_fork() noexcept {
  if (!is_writing_) env_.reset();
}

void Environment::check(int result) const {
  if (result == 0) return;
  if (result == mdb::kMapFull || result == mdb::kMapResized) throw Outgrown{};
  if (result > 0) throw FileError{result, path_};
  throw_damaged(std::string("is not a sound LMDB file (") + mdb::api.strerror(result) + ")");
}

size_t Environment::check_length(Access access) {
  struct stat status;
  if (::fstat(file_, &status) != 0) check(errno);
  const auto length = static_cast<size_t>(status.st_size);
  // The count of pages is in the first two.
  if (length < 2 * page_size_) throw_damaged("has only " + std::to_string(length) + " bytes");
  mdb::EnvInfo info;
  check(mdb::api.env_info(env_.get(), &info));
  const size_t pages = length / page_size_, whole = (info.last_page + 1) * page_size_;
  if (pages > info.last_page) return info.last_page + 1;

  std::lock_guard lock(mutex_);
  if (excused_ != std::pair(info.last_txn, length) &&
      !are_last_pages_free(file_, page_size_, info.last_txn, pages, info.last_page)) {
    throw_damaged("has " + std::to_string(length) + " of its " + std::to_string(whole) + " bytes");
  }
  excused_ = {info.last_txn, length};
  // So that later transactions need not look again.
  if (access == Access::kWrite && ::ftruncate(file_, static_cast<off_t>(whole)) != 0) check(errno);
  return pages;
}

Transaction::Transaction(Environment& environment, Access access)
    : environment_(environment), access_(access), pages_(environment.check_length(access)) {
  if (access == Access::kWrite) environment.is_writing_ = true;
  const unsigned flags = access == Access::kRead ? mdb::kReadOnly : 0;
  int result = mdb::api.txn_begin(environment.env_.get(), nullptr, flags, &txn_);
  if (result == 0) result = mdb::api.dbi_open(txn_, nullptr, 0, &database_);
  if (result == 0) result = mdb::api.cursor_open(txn_, database_, &cursor_);
  if (result != 0) end();
  environment.check(result);
}

std::optional<Bytes> Transaction::get(Bytes key) const {
  mdb::Val wanted{key.size(), key.data()}, value;
  if (access_ == Access::kRead) {
    if (!found(mdb::api.cursor_get(cursor_, &wanted, nullptr, mdb::kSetKey))) return std::nullopt;
    return value_after(bytes_of(wanted));
  }
  if (!found(mdb::api.get(txn_, database_, &wanted, &value))) return std::nullopt;
  return bytes_of(value);
}

// `key` is in its node. The LMDB of newer `lmdb` packages checks the first page of each large value
// that it returns. That would double a look-up's reads, and make it wait for each in turn.
Bytes Transaction::value_after(Bytes key) const {
  mdb::NodeHeader node;
  std::memcpy(&node, key.data() - sizeof(node), sizeof(node));
  const std::byte* const after_key = key.data() + key.size();
  const size_t page_size = environment_.page_size_;
  if (!(node.flags & mdb::NodeHeader::kValueIsLarge)) {
    if (node.value_size > page_size) environment_.throw_damaged("has a record that is too long");
    return {after_key, node.value_size};
  }
  uint64_t page;
  std::memcpy(&page, after_key, sizeof(page));
  const size_t offset = page * page_size + sizeof(mdb::PageHeader);
  if (page >= pages_ || offset + node.value_size > pages_ * page_size) {
    environment_.throw_damaged("has a record that lies past its end");
  }
  const std::byte* map = environment_.map_.load(std::memory_order_relaxed);
  if (map == nullptr) {
    mdb::Val wanted{key.size(), key.data()}, value;
    environment_.check(mdb::api.get(txn_, database_, &wanted, &value));
    map = bytes_of(value).data() - offset;
    environment_.map_.store(map, std::memory_order_relaxed);
  }
  return {map + offset, node.value_size};
}

void Transaction::copy(Bytes part, std::byte* out) const {
  const std::byte* const map = environment_.map_.load(std::memory_order_relaxed);
  while (!part.empty()) {
    const ssize_t copied = ::pread(environment_.file_, out, part.size(), part.data() - map);
    if (copied == 0) environment_.throw_damaged("is cut short");
    if (copied < 0 && errno == EINTR) continue;
    if (copied < 0) environment_.check(errno);
    part = part.subspan(copied);
    out += copied;
  }
}

void Transaction::put(Bytes key, Bytes value) {
  mdb::Val its_key{key.size(), key.data()}, its_value{value.size(), value.data()};
  environment_.check(mdb::api.put(txn_, database_, &its_key, &its_value, 0));
}

void Transaction::remove(Bytes key) {
  mdb::Val unwanted{key.size(), key.data()};
  found(mdb::api.del(txn_, database_, &unwanted, nullptr));
}

void Transaction::commit() {
  mdb::api.cursor_close(std::exchange(cursor_, nullptr));
  // It frees the transaction even if it fails.
  environment_.check(mdb::api.txn_commit(std::exchange(txn_, nullptr)));
}

bool Transaction::found(int result) const {
  if (result == mdb::kNotFound) return false;
  environment_.check(result);
  return true;
}

void Transaction::end() noexcept {
  if (cursor_ != nullptr) mdb::api.cursor_close(std::exchange(cursor_, nullptr));
  if (txn_ != nullptr) mdb::api.txn_abort(std::exchange(txn_, nullptr));
  if (access_ == Access::kWrite) environment_.is_writing_ = false;
}

}  // namespace ipcrc::kv
