// The import cache: one owner's extents, as this process has them mapped. Thread-safe.
//
// Each of the owner's arenas is mirrored, and an extent lies as far into the mirror as into the
// arena. So each is mapped once, and a block that spans several is in one piece here too.
#pragma once

#include <map>
#include <span>

#include "ipc/wire/packets.h"
#include "memory/reservation.h"
#include "os/mutex.h"

namespace ipcrc {

class Import;

// The imports under one block, from the lowest up. They stay mapped while it exists, unless the
// owner releases them.
using ImportList = std::vector<std::shared_ptr<Import>>;

class Import {
 public:
  Import(Driver& driver, const ExtentRecord& record, Range arena,
         std::shared_ptr<Reservation> mirror, Descriptor file);

  Driver& driver() const { return driver_; }
  ExtentId id() const { return record_.id; }
  // In the owner's addresses.
  Range range() const { return record_.range; }
  Range arena() const { return arena_; }
  Address to_local(Address owners) const { return mirror_->range().start + owners - arena_.start; }

 private:
  friend class ImportCache;

  Driver& driver_;
  const ExtentRecord record_;
  const Range arena_;
  const std::shared_ptr<Reservation> mirror_;
  // It loses its backing when the owner releases the memory.
  Extent extent_;
};

class ImportCache : public std::enable_shared_from_this<ImportCache> {
 public:
  // Whether `imports` is exactly what lies under `block`.
  static bool covers(std::span<const std::shared_ptr<Import>> imports, const BlockRef& block);

  // What is mapped under `range`. Some of it may be out of date.
  ImportList cached(Range range);
  // The import under `block` in the usual case that there is only one, or else null.
  std::shared_ptr<Import> find_single(const BlockRef& block);
  // Maps an extent of `arena`, in place of any that the owner had there before.
  std::shared_ptr<Import> add(Driver& driver, Range arena, const ExtentRecord& record,
                              Descriptor file);
  // The result keeps this cache alive, which must be owned by a shared_ptr.
  std::vector<ExportableExtent> exportable_extents(const ImportList& imports);

  void forget(const ExtentRecord& record);
  // Unmaps the extents under `range` that are in no ImportList.
  void release_idle(Range range = {0, SIZE_MAX});
  size_t mapped_bytes(const Driver& driver);

 private:
  using Map = std::map<Address, std::shared_ptr<Import>>;

  std::shared_ptr<Reservation> mirror_of(Driver& driver, Range arena);
  template <class Wanted>
  void unmap_if(Range range, Wanted wanted);

  Mutex<LockRank::kPeer> mutex_;
  Map imports_;
  std::map<Range, std::weak_ptr<Reservation>> mirrors_;
};

}  // namespace ipcrc
