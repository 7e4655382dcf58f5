// One block that is open here, however many storages are on it. There may be millions, so it is
// small. Not thread-safe: the Holder's lock guards it.
#pragma once

#include "ipc/holder/imports.h"
#include "ipc/transport/connection.h"

namespace ipcrc {

class Account;

// Whatever the caller wants to keep for as long as a block is open.
using Note = std::unique_ptr<void, void (*)(void*)>;

// A received block belongs to each region in which it was opened, and is asleep once all those are.
struct Membership {
  const Region* region = nullptr;
  bool asleep = false;
  // Whether it is to be kept, while it is asleep.
  bool keep = true;
};

// How a block is opened.
struct Opening {
  // No sleep is ever ordered for this one.
  static constexpr Region kNeverSleeping{"window"};

  // Null for the regions that it is in already.
  const Region* region = &kDefaultRegion;
  // A process that has the publication vouches for the block. It opens even if it is asleep
  // everywhere, and is then asleep here.
  bool of_publication = false;
  // With an AbsentDriver.
  bool only_to_keep = false;
};

class Hold {
 public:
  // A fence that had not passed when the block was opened. The records are null if it is lost.
  using Awaited = std::pair<std::shared_ptr<const PeerRecords>, PeerFence>;

  Hold(Account& account, const BlockRef& block, Stream stream)
      : account(account),
        generation(block.id.generation),
        owners_range(block.range),
        slot(static_cast<Slot>(block.id.slot)),
        first_stream_(stream) {}

  // In this process's addresses. The start is 0 until the block is mapped.
  Range range() const { return {address_, owners_range.size}; }
  // A process's own block has no imports.
  void map(std::span<std::shared_ptr<Import>> imports);
  ImportList imports() const;
  // These two are null for a process's own block.
  const Import* first_import() const { return lowest_.get(); }
  Driver* home() const { return lowest_ ? &lowest_->driver() : nullptr; }
  // Only for a block that has imports.
  BlockRef block(const Peer& owner) const;

  // Whether `test` is true of any of its imports. Unlike imports(), this copies nothing.
  template <class Test>
  bool any_import(Test test) const {
    return lowest_ && (test(*lowest_) ||
                       (extras_ && std::ranges::any_of(extras_->higher,
                                                       [&](auto& one) { return test(*one); })));
  }

  void join(const Region* region, bool asleep) {
    if (first_membership_.region == region || first_membership_.region == nullptr) [[likely]] {
      first_membership_ = {region ? region : &kDefaultRegion, asleep};
    } else if (region != nullptr) {
      join_another(region, asleep);
    }
  }
  std::vector<Membership*> memberships();
  // One that is awake, if there is any.
  const Membership& membership() const;

  // The streams that it was opened on, sent on, or recorded on.
  StreamSet streams() const;
  bool has_only(Stream stream) const;
  void add_stream(Stream stream);

  // The devices for which a caller may have cached a storage on it. If none was noted, the one that
  // it was first opened for.
  std::vector<Driver*> cached_for() const;
  void note_cached_for(Driver& driver);

  // Also forgets the fences that have passed, or that the new one implies.
  void add_awaited(Awaited awaited);
  std::vector<PeerFence> still_awaited() const;

  Account& account;
  const uint64_t generation;
  const Range owners_range;
  const Slot slot;
  // The storages on it, and the drops that streams have yet to pass.
  uint32_t uses = 0;
  Note note{nullptr, nullptr};

 private:
  // Allocated on demand, since most holds need none of it.
  struct Extras {
    ImportList higher;
    StreamSet other_streams;
    std::vector<Awaited> awaited;
    std::vector<Driver*> cached_for;
    std::vector<Membership> other_memberships;
  };

  Extras& extras();
  void join_another(const Region* region, bool asleep);

  Address address_ = 0;
  const Stream first_stream_;
  Membership first_membership_;
  std::shared_ptr<Import> lowest_;
  std::unique_ptr<Extras> extras_;
};

}  // namespace ipcrc
