// This process's state for one owner: its holds, its forwards, and its side of the holder table.
// Not thread-safe: the Holder's lock guards it.
#pragma once

#include <deque>
#include <unordered_map>

#include "ipc/holder/hold.h"
#include "ipc/holder/remote.h"

namespace ipcrc {

class Account {
 public:
  // A spend of a message that `sender` had forwarded.
  struct ForwardSpend {
    Peer sender;
    Spend spend;
    // Its index in the table's queue of spends.
    uint64_t position;
  };

  Account(Endpoint& endpoint, const Peer& owner) : remote(endpoint, owner) {}

  bool owner_gone() const { return remote.connection().closed(); }
  // Whether anything here still needs the account.
  bool in_use() const { return !holds_.empty() || !forwards_.all().empty(); }

  Hold* find(const BlockId& block);
  // Finds or makes the hold, and counts one more use. Throws if the block is retired.
  Hold& use(const BlockRef& block, Stream stream);
  // Unmarks and erases the hold.
  void release(Hold& hold);

  void spend(Spend spend);
  // For a forward. The owner echoes the spend to `sender`, if it lives to take it.
  void spend_forwarded(const Peer& sender, Spend spend);
  // Once the owner is gone: the spends that it did not echo.
  std::vector<ForwardSpend> take_unechoed();
  BlockRef forward(const Hold& hold, CreditId credit, Terms terms);

  // Our own copy of our forwards' credits. The owner's copy keeps the block alive. Ours keeps it
  // mapped, so that it can be handed over if the owner ends before the message is opened.
  void spend_own_copy(Spend spend);
  // Applies the owner's echoes, and the time limits. Returns when the next limit falls.
  Time update_forwards();
  const ImportList* forwarded_imports(CreditId credit, const BlockId& block) const;
  uint64_t forwarded_reads(const BlockId& block);
  size_t revoke_older_than(Duration age);
  size_t unopened() const { return forwards_.all().size(); }

  // Takes one read of our own copy, or throws if it has none.
  void redeem(CreditId credit);

  // A hold or a forward, in one of its regions.
  struct User {
    Membership& membership;
    // In the owner's addresses.
    Range range;
    const ImportList& imports;
    bool is_hold;
  };
  void for_each_user(const Driver& home, const std::function<void(const User&)>& visit);

  void add_to(UsageSummary& summary) const;

  Remote remote;
  // Null until the owner has welcomed us, and for good if it ended before that.
  std::shared_ptr<PeerRecords> records;

 private:
  struct Forwarded {
    BlockId block;
    Range range;
    ImportList imports;
    mutable Membership membership;
  };

  // Null unless a living owner reads the table.
  HolderTable* table() const { return records && !owner_gone() ? &records->table : nullptr; }
  void wake_owner();
  void forget_echoed();
  void count_forwarded(const BlockId& block, int64_t reads);
  void unmap_if_owner_gone(Range range);
  ShareError table_full() const;

  std::unordered_map<Slot, Hold> holds_;
  Credits<Forwarded> forwards_;
  // The reads of `forwards_` by slot and generation. Kept from the first time that they are asked
  // for, which is after the owner's end, so that other forwards don't pay for it.
  std::optional<std::map<std::pair<uint64_t, uint64_t>, uint64_t>> forwarded_reads_;
  std::deque<ForwardSpend> unechoed_;
};

}  // namespace ipcrc
