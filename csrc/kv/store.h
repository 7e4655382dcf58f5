// One open of a table's folder: its shards, which open at need, and descriptors of its lock file.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "kv/environment.h"
#include "kv/file_error.h"
#include "kv/layout.h"
#include "os/byte_locks.h"

namespace ipcrc::kv {

struct Folder {
  std::string path;
  // The device and inode of the lock file. Files are opened by name, and this shows whether the
  // name is still the table's.
  std::pair<size_t, size_t> identity;
  Access access;
  Layout layout;
};

class Store {
 public:
  explicit Store(Folder folder);
  Store(const Store&) = delete;
  ~Store();

  const Folder& folder() const { return folder_; }
  bool is_inherited() const;

  // An open of the lock file that no other call is using.
  std::unique_ptr<ByteLocks> take_lock_file();
  void put_back(std::unique_ptr<ByteLocks> lock_file) noexcept;

  // Runs `job` in one transaction, perhaps more than once. The caller has the shard's lock.
  template <class Job>
  void transact(size_t shard, Access access, Job job) {
    for (int overflows = 0;; ++overflows) {
      const std::shared_ptr<Environment> environment = open(shard, access, overflows);
      try {
        Transaction txn(*environment, access);
        job(txn);
        if (access == Access::kWrite) txn.commit();
        return;
      } catch (const Outgrown&) {
        // mdb_env_set_mapsize() would move the map under other readers, and lose it if it failed.
        close(shard, environment);
      } catch (const FileError&) {
        // LMDB refuses an environment for good after some failures of a write.
        close(shard, environment);
        throw;
      }
    }
  }

 private:
  struct alignas(64) Shard {
    Mutex<LockRank::kTableShard> mutex;
    // OpenFiles owns it.
    std::weak_ptr<Environment> environment;
  };

  std::shared_ptr<Environment> open(size_t shard, Access access, int overflows);
  void close(size_t shard, const std::shared_ptr<Environment>& environment);
  void check_in_place() const;

  const Folder folder_;
  const size_t forks_, most_idle_;
  std::vector<Shard> shards_;

  LeafMutex mutex_;
  std::vector<std::unique_ptr<ByteLocks>> idle_lock_files_;
};

}  // namespace ipcrc::kv
