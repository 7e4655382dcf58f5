// What all the processes that have one owner's extents know of them, so that they can sleep
// together. It outlives any of them, the owner too. docs/shared_sleep.md explains the protocol.
//
// It is one memory file: seats and entries, and behind them the backups. What a process says about
// itself is a lock on that file, so nothing of it is left when it dies. Every access to the records
// is sequentially consistent. Thread-safe.
#pragma once

#include <map>

#include "driver/mapped_counters.h"
#include "ipc/wire/message.h"
#include "os/byte_locks.h"
#include "os/step.h"

namespace ipcrc {

class Residence;

class ResidenceTable {
 public:
  static constexpr uint32_t kSeats = 256;
  static constexpr uint32_t kEntries = 1 << 15;

  // One process. It has an exclusive lock on its seat.
  struct Seat {
    // 0 once it has left in good order.
    Word name;
    Word pid;
    // The last of the table's changes that it has acted on.
    Word seen;
  };

  // One extent.
  struct Entry {
    Word id;
    // A ResidenceState.
    Word state;
    // Set while a process has it asleep. Others then keep no idle import of it.
    Word has_sleepers;
    // How often its contents have been lost.
    Word losses;
    // The pages that any publication has had, as a packed range.
    Word published;
    // The seats that have it awake, one bit each. Only the locks decide anything.
    Word awake[kSeats / 64];
    // Set when the bit of a process that died awake is cleared.
    Word died_awake;

    // Where its backup lies in the file, or 0.
    Word backup;
    // Rises before anybody writes there.
    Word backup_version;
    // The pages that the last save has copied, and all that have memory. Each is a packed range.
    Word saved, filled;
    // The seat that made the last save.
    Word saver;
    // The start of the owner's tag, for errors.
    char region[144];
  };

  // What a shared lock on an entry says.
  enum class Flag : uint64_t {
    // An exclusive one is for saving or restoring it, which is possible only while nobody is awake.
    kAwake = 1,
    kAsleep,
    kHasBackupPinned,
    kViewsBackup,
  };

  // Makes the owner's table. Throws where files take no locks.
  explicit ResidenceTable(const Peer& owner);
  // `file` is from file_for_peer(). A process that may not stay, or that finds no seat, can't
  // follow a sleep. It forbids all saving, and may use the table only to map what is there.
  ResidenceTable(const Peer& self, uint64_t owner, Descriptor file, bool may_stay);
  ~ResidenceTable();

  // The name of the owner.
  uint64_t owner() const { return owner_; }
  bool has_seat() const { return seat_ < kSeats; }
  uint32_t seat() const { return seat_; }
  // If there is none to be had, this forbids all saving too.
  Descriptor file_for_peer();
  bool forbids_saving() const { return records().forbids_saving.load() != 0; }

  const ByteLocks& locks() const { return locks_; }
  static Range bytes_for(Flag flag, uint32_t index) { return {kSpace * uint64_t(flag) + index, 1}; }
  // Locked by a sleeper that can hand this edition's memory over.
  static Range bytes_for_edition(uint64_t edition, uint32_t index);
  // Locked by a sleeper that wants these bytes of the extent kept.
  static Range bytes_for_keeping(Range part, uint32_t index);

  Entry& entry(uint32_t index) const { return records().entries[index]; }
  // For the owner. Nothing if all are in use.
  std::optional<uint32_t> add_entry(ExtentId id, std::string_view region);
  void remove_entry(uint32_t index) noexcept;

  // Where a new backup of `size` bytes lies. It has no memory yet.
  size_t add_backup(size_t size);
  void free_backup(Range bytes) noexcept;

  // The other processes that are alive, by their seats.
  std::map<uint32_t, Peer> others() const;
  uint64_t changes() const { return records().changes.load(); }
  // Returns the number of this change.
  uint64_t count_change() { return step(), records().changes.fetch_add(1) + 1; }
  void note_seen(uint64_t changes) { step(), records().seats[seat_].seen.store(changes); }
  uint64_t seen_by(uint32_t seat) const { return records().seats[seat].seen.load(); }

  // This process's residences. The lock guards their state too.
  Mutex<LockRank::kResidenceTable> mutex;
  std::map<uint32_t, std::pair<const Residence*, std::weak_ptr<Residence>>> residences;

 private:
  // The locked bytes of one kind begin at a multiple of this.
  static constexpr uint64_t kSpace = kEntries;

  struct Records {
    Word forbids_saving;
    Word changes;
    Word backups_end;
    Word seats_used, entries_used;
    Seat seats[kSeats];
    Entry entries[kEntries];
  };
  static constexpr size_t kBytes = round_up(sizeof(Records), kHugePage);

  Records& records() const { return *memory_.as<Records>(); }
  void take_seat(const Peer& self);

  const uint64_t owner_;
  const ByteLocks locks_;
  const SharedMemory memory_{locks_.file(), kBytes};
  uint32_t seat_ = kSeats;
  // Guarded by the lock. A stopped holder may still have some of them locked.
  std::vector<uint32_t> removed_entries_;
};

}  // namespace ipcrc
