// This process as a holder: opening, forwarding and releasing other processes' blocks.
// Thread-safe. docs/sharing.md explains the protocol.
//
// A process that opens its own message is its own holder, by the same steps, but maps nothing.
#pragma once

#include <unordered_map>

#include "driver/waitlist.h"
#include "ipc/holder/account.h"
#include "ipc/holder/gates.h"
#include "os/mutex.h"

namespace ipcrc {

class Holder {
 public:
  Holder(Endpoint& endpoint, Residences& residences, StreamFences& fences, Gates::Timeout timeout);

  // Takes hold of the block for `stream` and maps it, or throws and leaves all as it was. Each call
  // needs a drop() or an undo().
  Hold& hold(const Message& message, Driver& home, Stream stream, const Opening& opening,
             Time deadline);
  // Holds once more a block that is open here. Also returns Hold::cached_for().
  std::pair<Hold*, std::vector<Driver*>> hold_again(const BlockId& block, const Opening& opening,
                                                    Time deadline);
  void note_cached_for(Hold& hold, Driver& driver);
  // Makes `stream` wait for the sender's.
  void order(Hold& hold, const Delivery& delivery, Stream stream, Time deadline);
  void spend(const Delivery& delivery, uint64_t reads, Time deadline);
  // One read of each. It does not wait if their blocks are held.
  void spend(std::span<const Message> messages, Time deadline);
  // Takes one read, or throws if the message has none. It asks the process that counts them.
  void redeem(const Message& message, Time deadline);
  // The block is released once `current`, and every stream that has used it, has passed this point.
  void drop(Hold& hold, Stream current);
  // For a hold that no kernel has used.
  void undo(Hold& hold);

  // Maps a held block's extents once more, outside the cache, where its owner can't withdraw them.
  ImportList map_uncached(Hold& hold, Message message, Time deadline);
  // Null if the peer is gone, or can't be reached.
  std::shared_ptr<const PeerRecords> records_of(const Peer& peer, Time deadline) {
    return reach(peer, deadline)->records;
  }

  // These accept any address.
  bool has(Range bytes);
  void record_stream(Address address, Stream stream);
  std::optional<uint64_t> references(Address address, Time deadline);

  // Fills in all but the sender's own part of the delivery.
  Message forward(Range bytes, CreditId credit, Terms terms);
  // Records `stream` on the block, if it is open here. Returns the fences that this process waited
  // for when it opened it, and that have yet to pass.
  std::vector<PeerFence> note_send(Address address, Stream stream);
  References inquire(const Delivery& delivery, Time deadline);

  // These serve peers, once an owner is gone.
  std::vector<ExportableExtent> exportable_extents(const Fetch& request);
  void spent_orphan(const SpentOrphan& notice);
  void redeem_orphan(const Peer& owner, CreditId credit);

  // These are for sleep: see holder_sleep.cpp.

  struct Slept {
    std::vector<ResidencePtr> residences;
    size_t released_bytes = 0;
    // What stays mapped because it is classic, and because it has no residence or no descriptor.
    size_t classic_bytes = 0;
    size_t stuck_bytes = 0;
  };

  // The devices on which it has received memory.
  std::set<Driver*> homes();
  // The imports that sleep() would unmap.
  std::vector<Parting> plan_sleep(const Driver& home, std::span<const SleepOrder> orders);
  // Unmaps the imports whose blocks are then all asleep. No queued work may use the regions.
  Slept sleep(const Driver& home, std::span<const SleepOrder> orders, ExtentId newest_inherited);
  std::vector<ResidencePtr> sleeping(const Driver& home, std::span<const Region* const> regions);
  // The caller has a Residence::Waking for each of the above. If this throws, it has mapped none.
  void wake(const Driver& home, std::span<const Region* const> regions);
  // The imports under `bytes`. Nothing unless they lie in a received block.
  ImportList imports_under(Range bytes);
  void release_idle_of_sleepers();
  void add_to(const Driver& home, SharedByRegion& regions);

  // Whether some peer has yet to be sent a notice.
  bool has_notices();
  // Whether some drop waits for a stream.
  bool awaits_streams();
  // Releases what the streams are done with. Returns when to call it again.
  Time tick();
  // See Waitlist::resume_after_capture().
  void resume_after_capture();
  void release_idle_imports();
  // Waits for the closes of classic memory, which wait for running kernels.
  void finish_closes(Time deadline);

  size_t revoke_older_than(Duration age);
  size_t unopened();
  void add_to(UsageSummary& summary);
  size_t imported_bytes(const Driver& driver, bool asleep = false);
  uint64_t waits_given_up() const { return gates_.given_up(); }

 private:
  using Lock = std::unique_lock<Mutex<LockRank::kSharing>>;

  struct ByAddress {
    using is_transparent = void;
    static Address key(Address address) { return address; }
    static Address key(const Hold* hold) { return hold->range().start; }
    bool operator()(auto left, auto right) const { return key(left) < key(right); }
  };

  std::shared_ptr<Account> reach(const Peer& peer, Time deadline);
  ImportList map(Account& account, const FetchTarget& target, const Message& message, bool vouched,
                 Time deadline);
  std::vector<std::shared_ptr<Account>> all_accounts();

  // These need the lock.
  // Begins to register with `peer`, if that is not done yet.
  const std::shared_ptr<Account>& account_with(const Peer& peer);
  void spend_in(Account& account, const Delivery& delivery, uint64_t reads);
  void pass_on_unechoed(Account& account);
  Account* find_account(const Peer& peer);
  Hold* find_hold(Range bytes);
  void place(Hold& hold, std::span<std::shared_ptr<Import>> imports);
  // It may unlock, and stays so if it throws.
  void join(Hold& hold, const Opening& opening, Lock& lock, Time deadline) {
    if (hold.any_import([](const Import& import) { return import.is_asleep(); })) [[unlikely]] {
      return join_sleeping(hold, opening, lock, deadline);
    }
    hold.join(opening.region, /*asleep=*/false);
  }
  void join_sleeping(Hold& hold, const Opening& opening, Lock& lock, Time deadline);
  struct Falling;
  std::vector<Falling> find_falling(const Driver& home, std::span<const SleepOrder> orders);
  void end_use(Hold& hold);
  void release_passed();
  void resume_drops();

  Endpoint& endpoint_;
  const Peer& self_ = endpoint_.self;
  EventLoop& loop_ = endpoint_.loop;
  Residences& residences_;
  StreamFences& fences_;
  Gates gates_;

  Mutex<LockRank::kSharing> mutex_;
  std::unordered_map<uint64_t, std::shared_ptr<Account>> accounts_;
  std::set<Hold*, ByAddress> by_address_;
  Waitlist<Hold*> dropped_;
  // The devices that have had classic memory open.
  std::set<Driver*> openers_;
};

}  // namespace ipcrc
