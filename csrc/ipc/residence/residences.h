// All the residence tables that this process has a seat in, and its *follower*: the thread that
// keeps up with what the others do in them. Thread-safe.
//
// A sleeper keeps the resident memory alive, in case all who are awake die. So after a save it must
// let go of its descriptor, and after a restore get the new one. Whoever has changed a table nudges
// the others. Deaths are found by polling.
#pragma once

#include "ipc/residence/head_start.h"
#include "ipc/residence/residence.h"
#include "ipc/transport/endpoint.h"
#include "os/timer_thread.h"

namespace ipcrc {

class Residences {
 public:
  using TablePtr = std::shared_ptr<ResidenceTable>;
  using Tables = std::set<TablePtr>;
  // The number of one change in each table.
  using Changes = std::map<TablePtr, uint64_t>;

  // Saves those that it can. Returns whether there were any.
  using Save = std::function<bool(std::span<const ResidencePtr>)>;

  // What the follower calls.
  struct Duties {
    // Unmaps the idle imports that another process has asleep.
    std::function<void()> release_idle;
    Save save;
  };

  Residences(Endpoint& endpoint, Duties duties);

  // Null where files take no locks, or there is no descriptor for it.
  TablePtr own_table();
  // Null if this process has no seat there.
  TablePtr find_table(uint64_t owner);
  TablePtr open_table(uint64_t owner, Descriptor file);
  std::vector<ResidencePtr> all();

  // Has the follower do a round now.
  void poke() { follower_.run_by(Clock::now()); }
  // The same, and waits until it has, or for `patience`, or until Ctrl-C.
  void await_round(Duration patience);
  // Counts a change in each of these tables, and tells the others to look at it.
  Changes nudge(const Tables& tables);
  // Waits until all of them have, or for `patience`, or until Ctrl-C. Later changes don't count,
  // since a peer sees one of its own only at its next poll.
  void await_others(const Changes& changes, Duration patience);
  Packet answer(const Recall& recall);
  // Says why memory could not be saved, unless that was the last reason too.
  void report_unsaved(const std::exception& error) noexcept;

  void stop() { follower_.stop(TimerThread::kPatienceAtExit); }

 private:
  Time follow();
  bool follow(const TablePtr& table);
  void recall(ResidenceTable& table, std::vector<ResidencePtr> lacking);
  void save_abandoned(const TablePtr& table, std::span<const ResidencePtr> sleeping);
  std::vector<TablePtr> all_tables();

  Endpoint& endpoint_;
  const Duties duties_;

  Mutex<LockRank::kResidences> mutex_;
  TablePtr own_table_;
  std::map<uint64_t, std::weak_ptr<ResidenceTable>> tables_;
  std::string last_failure_;

  // Rises as each round begins, and as it ends. Sequentially consistent.
  std::atomic<uint64_t> half_rounds_ = 0;
  // For each table that has an extent that could be saved. Only the follower uses it.
  std::map<uint64_t, HeadStart> head_starts_;
  TimerThread follower_;
};

// What one region has of shared memory on one device.
struct SharedInRegion {
  size_t received_bytes = 0;
  std::set<ResidencePtr> residences;
  // The other processes that have some of it open and awake.
  std::set<int64_t> awake_pids;
};
using SharedByRegion = std::map<const Region*, SharedInRegion>;

// A backup counts for the process that has last written it, and for all once that one has ended.
size_t backup_bytes_of(const std::vector<ResidencePtr>& residences);
std::map<Driver*, std::vector<ResidencePtr>> by_device(std::span<const ResidencePtr> residences);
Residences::Tables tables_of(std::span<const ResidencePtr> residences);

}  // namespace ipcrc
