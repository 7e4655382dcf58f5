// The import cache: one owner's extents, as this process has them mapped. Thread-safe.
//
// Each of the owner's arenas is mirrored, and an extent lies as far into the mirror as into the
// arena. So each is mapped once, and a block that spans several is in one piece here too. A classic
// extent is its whole arena, and lies wherever the driver opens it.
#pragma once

#include <map>
#include <span>

#include "ipc/residence/exportable.h"
#include "memory/reservation.h"
#include "os/mutex.h"

namespace ipcrc {

class Import;

// The imports under one block, from the lowest up. They stay mapped while it exists, unless the
// owner releases them or they sleep.
using ImportList = std::vector<std::shared_ptr<Import>>;

class Import {
 public:
  // The arena begins at `start` here. A classic one has no mirror.
  Import(Driver& driver, const ExtentRecord& record, Range arena, Address start,
         std::shared_ptr<Reservation> mirror);

  Driver& driver() const { return driver_; }
  ExtentId id() const { return record_.id; }
  // In the owner's addresses.
  Range range() const { return record_.range; }
  Range arena() const { return arena_; }
  Address to_local(Address owners) const { return start_ + owners - arena_.start; }
  bool is_classic() const { return record_.is_classic; }
  // For a classic one, the device in whose context it is open.
  Driver* opener() const { return opener_; }
  // Null for one that can't sleep.
  const ResidencePtr& residence() const { return residence_; }
  // Acquire: pairs with the release after it is mapped.
  bool is_asleep() const { return asleep_.load(std::memory_order_acquire); }
  // See SleepLimits::newest_inherited.
  ExtentId local_id() const { return extent_.id(); }

 private:
  friend class ImportCache;

  bool try_wake();

  Driver& driver_;
  const ExtentRecord record_;
  const Range arena_;
  const Address start_;
  const std::shared_ptr<Reservation> mirror_;
  // These two are set before anybody else has the import.
  Driver* opener_ = nullptr;
  ResidencePtr residence_;
  // It loses its backing in sleep, and when the owner releases the memory.
  Extent extent_;
  std::atomic<bool> asleep_ = false;
};

class ImportCache : public std::enable_shared_from_this<ImportCache> {
 public:
  // Whether `imports` is exactly what lies under `block`.
  static bool covers(std::span<const std::shared_ptr<Import>> imports, const BlockRef& block);

  // What is mapped under `range`. Some of it may be out of date.
  ImportList cached(Range range);
  // The import under `block` in the usual case that there is only one, or else null.
  std::shared_ptr<Import> find_single(const BlockRef& block);
  // Maps an extent of `arena`, in place of any that the owner had there before. One that is listed
  // in `table`, and is not resident, is added asleep.
  std::shared_ptr<Import> add(Driver& driver, Range arena, const ExtentRecord& record,
                              Descriptor file, std::shared_ptr<ResidenceTable> table = nullptr,
                              DescriptorBudget budget = DescriptorBudget::kOptional);
  // The same for a classic extent, which is opened for the kernels of `user`.
  std::shared_ptr<Import> add_classic(Driver& driver, Driver& user, Range arena,
                                      const ExtentRecord& record);
  // The result keeps this cache alive, which must be owned by a shared_ptr.
  std::vector<ExportableExtent> exportable_extents(const ImportList& imports);

  void forget(const ExtentRecord& record);
  // Unmaps the extents under `range` that are in no ImportList.
  void release_idle(Range range = {0, SIZE_MAX});
  // The same for those that any process has asleep, since they would keep the memory resident.
  void release_idle_of_sleepers(Range range = {0, SIZE_MAX});
  size_t bytes(const Driver& driver, bool asleep);

  // No queued work may use it.
  void put_to_sleep(Import& import, Range kept);
  // False if its contents are not resident, or we have yet to get their memory.
  bool try_wake(Import& import);

 private:
  using Map = std::map<Address, std::shared_ptr<Import>>;

  // It unmaps what lies in the record's place, unless that is the same extent.
  std::shared_ptr<Import> find_or_make_room(const ExtentRecord& record);
  std::shared_ptr<Reservation> mirror_of(Driver& driver, Range arena);
  template <class Wanted>
  void unmap_if(Range range, Wanted wanted);

  Mutex<LockRank::kPeer> mutex_;
  Map imports_;
  std::map<Range, std::weak_ptr<Reservation>> mirrors_;
};

}  // namespace ipcrc
