// A summary of what one process shares, holds and has asleep, for `python -m torch_ipcrc ps`.
#pragma once

#include <map>

#include "driver/driver.h"

namespace ipcrc {

class UsageSummary {
 public:
  enum class Kind : uint32_t {
    kNothing,
    kOwned,     // blocks that are shared from here
    kUnopened,  // messages with reads left that keep memory alive here
    kHolder,    // the owned blocks that process `pid` has open
    kHeld,      // blocks that are open here, of process `pid`
    kOrphaned,  // the same, and that process has ended
    kAsleep,    // the regions that are asleep here, and the memory that they need to wake
    kBackups,   // the regions' backups
  };

  struct Row {
    Kind kind;
    int32_t device_index;
    Uuid device;
    int64_t pid;
    uint64_t count;
    uint64_t bytes;
    // Those of `bytes` that their owner has dropped.
    uint64_t limbo_bytes;
    int64_t oldest_ns;

    void add(size_t size, bool in_limbo) {
      ++count;
      bytes += size;
      limbo_bytes += in_limbo ? size : 0;
    }
    void note_age(Duration age) { oldest_ns = std::max<int64_t>(oldest_ns, age.count()); }
  };

  Row& row(Kind kind, const Driver& driver, int64_t pid = 0) {
    const Row fresh{kind, driver.index(), driver.uuid(), pid, 0, 0, 0, 0};
    return rows_.try_emplace({kind, driver.index(), pid}, fresh).first->second;
  }
  const auto& rows() const { return rows_; }

 private:
  std::map<std::tuple<Kind, int, int64_t>, Row> rows_;
};

}  // namespace ipcrc
