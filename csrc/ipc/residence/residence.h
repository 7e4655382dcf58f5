// This process's part in one shared extent: whether it is awake here, and the memory that it keeps
// for the others while it is not. It maps and copies nothing. Thread-safe.
//
// The contents are either *resident*, in one backing that all who are awake have mapped, or *saved*
// in the table's file. Each restore makes a new backing: the next *edition*.
#pragma once

#include "heap/supply.h"
#include "ipc/residence/table.h"
#include "memory/mapped_memory.h"

namespace ipcrc {

struct ResidenceState {
  enum Phase : uint64_t {
    kResident,
    kSaved,
    // Resident, and no program has had it since the restore. So the backup is still right.
    kRestored,
  };

  static ResidenceState of(uint64_t word) { return {word >> 2, static_cast<Phase>(word & 3)}; }
  uint64_t word() const { return edition << 2 | phase; }

  uint64_t edition;
  Phase phase;
};

class Residence;
using ResidencePtr = std::shared_ptr<Residence>;

// A shared extent that is about to fall asleep here, and what of it is to be kept.
struct Parting {
  ResidencePtr residence;
  Range kept;
};

// Ranges of an extent count from its start.
class Residence : public std::enable_shared_from_this<Residence> {
 public:
  // One edition's memory, for another process. The file is empty if this one does not have it.
  struct Handover {
    Descriptor file = {};
    uint64_t edition = 0;
    // In place of both, for classic memory.
    ClassicHandle handle = {};
  };

  // While one lives, the contents stay resident. Unless it is committed, the extent is still asleep
  // here afterwards.
  class Waking {
   public:
    Waking(Waking&&) = default;
    ~Waking();

    const ResidencePtr& residence() const { return residence_; }
    const std::shared_ptr<Backing>& backing() const { return backing_; }
    // The caller has mapped the backing, and lets the program use it.
    void commit();

   private:
    friend class Residence;
    Waking(ResidencePtr residence, std::shared_ptr<Backing> backing)
        : residence_(std::move(residence)), backing_(std::move(backing)) {}

    ResidencePtr residence_;
    std::shared_ptr<Backing> backing_;
  };

  // The sole right to save or restore the extent, which nobody has awake. If the process dies
  // before it commits, nothing has changed.
  class Work {
   public:
    Work(Work&&) = default;
    ~Work();

    Residence& residence() const { return *residence_; }
    // Null if the contents are saved, or if this process has yet to get their memory.
    const std::shared_ptr<Backing>& backing() const { return backing_; }

    // The whole pages that any sleeper wants kept. If there are any, the published ones too.
    Range wanted() const;
    // Whether nothing can write to the memory or the backup behind the saver's back: neither the
    // last kernels of a process that has died awake, nor a tensor of backup_of().
    bool is_undisturbed() const;
    // Call this before writing `pages` of the backup. Returns its new version.
    uint64_t begin_save(Range pages);
    void commit_save(Range pages) &&;
    // The whole of a save in the phase kRestored, in which there is nothing to copy.
    void call_saved() &&;
    Waking commit_restore(std::shared_ptr<Backing> backing) &&;

   private:
    friend class Residence;
    Work(ResidencePtr residence, std::shared_ptr<Backing> backing)
        : residence_(std::move(residence)), backing_(std::move(backing)) {}

    ResidencePtr residence_;
    std::shared_ptr<Backing> backing_;
  };

  // For the owner, whose extent is awake. Null if the table is full.
  static ResidencePtr add(std::shared_ptr<ResidenceTable> table, const Extent& extent,
                          std::string_view region, Supply& supply);
  // For a holder, which then calls try_wake() or fall_asleep().
  static ResidencePtr join(std::shared_ptr<ResidenceTable> table, uint64_t index, ExtentId id,
                           size_t size, Driver& driver);
  ~Residence();
  // For the owner, which has released the extent. Its backup and its entry end with this object.
  void retire();

  const std::shared_ptr<ResidenceTable>& table() const { return table_; }
  uint32_t index() const { return index_; }
  ExtentId id() const { return id_; }
  size_t size() const { return size_; }
  Driver& driver() const { return driver_; }
  std::string region() const;
  ResidenceState state() const { return ResidenceState::of(entry().state.load()); }
  bool is_saved() const { return state().phase == ResidenceState::kSaved; }
  bool has_sleepers() const { return entry().has_sleepers.load() != 0; }
  uint64_t losses() const { return entry().losses.load(); }
  // The same when it was last awake here.
  uint64_t losses_when_awake() const { return std::min(losses(), losses_at_sleep_.load()); }
  // Only a save that keeps nothing counts as a loss, so any other will keep `part` from now on.
  void note_published(Range part);
  bool is_awake_in(uint32_t seat) const { return entry().awake[seat / 64].load() >> seat % 64 & 1; }

  // What the others are doing with it.
  enum class Use { kNone, kAwake, kWork };
  Use use_by_others() const;

  // Nothing unless the contents are resident, nobody is working on them, and we have their memory.
  std::optional<Waking> try_wake();
  // `backing` is what the caller has just unmapped, if anything. The memory stays until `kept` is
  // saved, with what the other sleepers want kept.
  void fall_asleep(std::shared_ptr<Backing> backing, Range kept);
  bool is_asleep() const;
  Range kept() const;
  std::optional<Work> try_work();

  // Whether this process could keep the memory without a mapping, and hand it over.
  bool can_hand_over() const;
  Handover hand_over() const;
  // Takes it, if it is of the present edition and is wanted.
  void offer(Handover handover, DescriptorBudget budget);
  // Has the follower get a descriptor, though the extent is awake here.
  void ask_for_descriptor();
  // Lets go of memory that is no longer the extent's. Returns whether we need the present one.
  bool follow();
  // Null if the device has no room.
  std::shared_ptr<Backing> make_backing();

  // Where the backup lies in the table's file, and what the last save has put there.
  size_t backup_offset() const { return entry().backup.load(); }
  uint64_t backup_version() const { return entry().backup_version.load(); }
  Range saved_pages() const;
  Range filled_pages() const;
  uint32_t saver() const { return static_cast<uint32_t>(entry().saver.load()); }
  void set_pinned(bool pinned);
  bool is_pinned() const;
  bool is_pinned_by_others() const;
  // Says that the backup may be written for as long as `viewer`'s file is open or mapped.
  void note_view(const ByteLocks& viewer);
  // Does nothing unless it is awake here, and no process has the backup pinned or in view.
  void drop_backup();

 private:
  using Flag = ResidenceTable::Flag;

  Residence(std::shared_ptr<ResidenceTable> table, uint32_t index, ExtentId id, size_t size,
            Driver& driver, Supply* supply);

  ResidenceTable::Entry& entry() const { return table_->entry(index_); }
  // The same, for a write.
  ResidenceTable::Entry& change() const { return step(), entry(); }
  const ByteLocks& locks() const { return table_->locks(); }
  Range bytes_for(Flag flag) const { return ResidenceTable::bytes_for(flag, index_); }
  Range pages_in(const Word& word) const;

  // These need the table's lock.
  std::shared_ptr<Backing> present_backing() const;
  void hold(std::shared_ptr<Backing> backing, uint64_t edition);
  void let_go() noexcept;
  void show_awake(bool awake) noexcept;
  void unlock_sleeper() noexcept;
  void unlock_all() noexcept;
  void recover();
  void free_backup() noexcept;

  const std::shared_ptr<ResidenceTable> table_;
  const uint32_t index_;
  const ExtentId id_;
  const size_t size_;
  Driver& driver_;
  // Only in the owner, whose limit the memory counts against.
  Supply* const supply_;

  bool awake_ = false;
  bool asleep_ = false;
  // Read without the lock.
  std::atomic<uint64_t> losses_at_sleep_ = UINT64_MAX;
  size_t wakers_ = 0;
  bool working_ = false;
  bool pinned_ = false;
  bool retired_ = false;
  bool wants_descriptor_ = false;
  // Whether its edition is locked as one that we can hand over.
  bool shows_edition_ = false;
  Range kept_;
  uint64_t edition_ = 0;
  // While it is awake. Only the mapping keeps it, so that releasing the extent frees the memory.
  std::weak_ptr<Backing> mapped_;
  // While it is asleep, or if `mapped_` can't be handed over.
  std::shared_ptr<Backing> held_;
};

}  // namespace ipcrc
