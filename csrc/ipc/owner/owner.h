// This process as an owner: its shared blocks, their credits, and when a block leaves limbo.
// Thread-safe. docs/sharing.md explains the protocol.
#pragma once

#include <deque>
#include <map>
#include <set>

#include "ipc/owner/exports.h"
#include "ipc/wire/credits.h"
#include "ipc/wire/packets.h"
#include "os/mutex.h"
#include "os/process_watch.h"

namespace ipcrc {

// One block that is shared from here.
struct SharedBlock {
  size_t nbytes;
  const Driver* driver;
  std::vector<int64_t> pids;
  uint64_t unopened;
  bool in_limbo;
  Duration age;
};

class Owner {
 public:
  Owner(const Peer& self, Residences& residences);

  const Descriptor& ledger_file() const { return ledger_file_; }

  // Shares the block that contains `bytes`, if it is not shared yet, and gives it a credit. Nothing
  // if they lie in no block of ours. Throws if the block is asleep.
  std::optional<BlockRef> issue(Range bytes, CreditId credit, Terms terms);
  // Throws unless the block lives, lies where `block` says, and is awake or need not be.
  void validate(const BlockRef& block, bool may_sleep);
  void entered_limbo(Slot slot);

  // Registers a holder until `watch` says that it is gone. Returns its table.
  Descriptor admit(const Peer& peer, pid_t pid, std::shared_ptr<const ProcessWatch> watch);
  std::vector<ExportableExtent> exportable_extents(const BlockRef& block);

  // These are for sleep: see owner_sleep.cpp.

  // The listed extents under the regions' shared blocks, with the hull of those blocks in each.
  std::map<ExtentId, std::pair<Parting, Range>> plan_sleep(const Driver& driver,
                                                           std::span<const SleepOrder> orders);
  // Those under `bytes` of a shared block. Nothing if they lie in none.
  std::vector<ExportableExtent> extents_under(Range bytes);
  ResidencePtr find_residence(ExtentId id);
  void forget_extents(std::span<const ExtentId> extents);
  void add_to(const Driver& driver, SharedByRegion& regions);

  // Retires what the holders have released.
  void catch_up();
  // The same, after asking the kernel which of them have exited.
  void collect();
  // Whether a holder has hung up, and will be gone in a moment.
  bool has_dying_holder();
  // For the service thread. Returns when to call it again, unless a Doorbell comes first.
  Time tick();

  void spend(Spend spend);
  // Takes one read, or throws if the message has none.
  void redeem(CreditId credit);
  // Returns how many messages it gave up.
  size_t revoke_older_than(Duration age);

  References inquire(const Inquire& inquiry);
  uint64_t references(Slot slot);
  std::vector<SharedBlock> shared_blocks();
  void add_to(UsageSummary& summary);
  size_t limbo_bytes(const Driver& driver);
  // Messages sent from here that have reads left.
  size_t unopened();

 private:
  struct Registration {
    int64_t pid_to_show() const { return pid ? pid : peer.pid; }

    Peer peer;
    pid_t pid;
    std::shared_ptr<const ProcessWatch> watch;
    HolderTable table;
  };

  struct Record {
    const Driver& driver() const;

    // Empty while the slot is free.
    Range range;
    uint64_t generation : 63 = 0;
    uint64_t in_limbo : 1 = false;
    // The reads left of all the block's credits together.
    uint64_t reads = 0;
    Time shared_at;
  };

  struct Subject {
    Slot slot;
    // Who sent the message. A forwarder's credit stays valid after it has died.
    uint64_t sender;
  };

  // These need the lock.
  Slot take_slot();
  bool is_current(const BlockId& block) const;
  const Record& record_of(const BlockRef& block) const;
  bool read_tables();
  bool take_forwards();
  void apply(Spend spend);
  void reap_holders(bool only_if_hung_up);
  void make_all_candidates();
  void retire_candidates();
  void try_to_retire(Slot slot);
  bool is_marked(Slot slot) const;
  uint64_t count_references(Slot slot) const;
  void refresh();

  const Peer self_;
  const Descriptor ledger_file_;
  Ledger ledger_;

  Mutex<LockRank::kSharing> mutex_;
  std::deque<Record> records_;
  std::vector<Slot> free_slots_;
  Credits<Subject> credits_;
  // The reads left of the forwarded ones among them, by slot and sender.
  std::map<std::pair<Slot, uint64_t>, uint64_t> forwarded_reads_;
  Exports exports_;
  std::vector<std::unique_ptr<Registration>> holders_;
  // Slots that may be ready to retire. Only these are checked, however large limbo is.
  std::vector<Slot> candidates_;
  std::vector<Spend> spends_;
  std::map<const Driver*, size_t> limbo_bytes_;
  size_t own_credits_ = 0;
};

}  // namespace ipcrc
