#include "ipc/residence/table.h"

#include <fcntl.h>

namespace ipcrc {
namespace {

// Editions that differ by this many share their locked bytes.
constexpr uint64_t kEditionSpaces = uint64_t{1} << 24;
constexpr uint64_t kFirstEditionSpace = 8;
constexpr uint64_t kKeepingStart = uint64_t{1} << 60;
constexpr uint64_t kLargestExtent = uint64_t{1} << 44;

}  // namespace

ResidenceTable::ResidenceTable(const Peer& owner)
    : owner_(owner.name), locks_(create_growing_file("ipcrc-residences", kBytes)) {
  records().backups_end.store(kBytes);
  take_seat(owner);
}

ResidenceTable::ResidenceTable(const Peer& self, uint64_t owner, Descriptor file, bool may_stay)
    : owner_(owner), locks_(make_own(std::move(file))) {
  if (may_stay) take_seat(self);
  if (!has_seat()) records().forbids_saving.store(1);
}

ResidenceTable::~ResidenceTable() {
  if (has_seat()) records().seats[seat_].name.store(0);
}

void ResidenceTable::take_seat(const Peer& self) {
  uint32_t index = 0;
  while (index < kSeats && !locks_.try_lock({index, 1}, ByteLocks::Mode::kExclusive)) ++index;
  if (index == kSeats) return;
  Seat& seat = records().seats[seat_ = index];
  if (seat.name.load() != 0) {
    const uint64_t bit = uint64_t{1} << (index % 64);
    for (uint32_t at = std::min<uint64_t>(records().entries_used.load(), kEntries); at-- > 0;) {
      if ((entry(at).awake[index / 64].load() & bit) == 0) continue;
      entry(at).died_awake.store(1);
      entry(at).awake[index / 64].fetch_and(~bit);
    }
  }
  seat.seen.store(changes());
  seat.pid.store(self.pid);
  seat.name.store(self.name);
  raise_to(records().seats_used, index + 1);
}

Descriptor ResidenceTable::file_for_peer() {
  Descriptor file = reopen(locks_.file());
  if (!file && (errno == EMFILE || errno == ENFILE)) throw_errno("open a memory file");
  if (!file) records().forbids_saving.store(1);
  return file;
}

Range ResidenceTable::bytes_for_edition(uint64_t edition, uint32_t index) {
  return {kSpace * (kFirstEditionSpace + edition % kEditionSpaces) + index, 1};
}

Range ResidenceTable::bytes_for_keeping(Range part, uint32_t index) {
  return {kKeepingStart + kLargestExtent * index + part.start, part.size};
}

std::optional<uint32_t> ResidenceTable::add_entry(ExtentId id, std::string_view region) {
  std::lock_guard lock(mutex);
  // A process that wakes is awake before it stops being asleep, and the other way round.
  const auto unused = std::ranges::find_if(removed_entries_, [this](uint32_t index) {
    return !residences.contains(index) && !locks_.find_other(bytes_for(Flag::kAwake, index)) &&
           !locks_.find_other(bytes_for(Flag::kAsleep, index)) &&
           !locks_.find_other(bytes_for(Flag::kAwake, index));
  });
  uint64_t index = records().entries_used.load();
  if (unused != removed_entries_.end()) {
    index = *unused;
    removed_entries_.erase(unused);
  } else if (index < kEntries) {
    records().entries_used.store(index + 1);
  } else {
    return std::nullopt;
  }
  Entry& fresh = *new (&entry(index)) Entry{};
  region.copy(fresh.region, sizeof(fresh.region));
  fresh.id.store(id);
  return index;
}

void ResidenceTable::remove_entry(uint32_t index) noexcept try {
  std::lock_guard lock(mutex);
  entry(index).id.store(0);
  removed_entries_.push_back(index);
} catch (const std::bad_alloc&) {
  // The entry is never used again.
}

size_t ResidenceTable::add_backup(size_t size) {
  const size_t rounded = round_up(size, kHugePage) + kHugePage;
  const size_t start = records().backups_end.fetch_add(rounded);
  if (start < kBytes || start % kHugePage != 0) throw bad_message("has a damaged table");
  // Unlike ftruncate(), this does no harm if another process has made the file longer meanwhile.
  checked(::fallocate(locks_.file().get(), 0, static_cast<off_t>(start + rounded - 1), 1),
          "make room for a backup");
  free_backup({start + rounded - kHugePage, kHugePage});
  return start;
}

void ResidenceTable::free_backup(Range bytes) noexcept {
  ::fallocate(locks_.file().get(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE,
              static_cast<off_t>(bytes.start), static_cast<off_t>(bytes.size));
}

std::map<uint32_t, Peer> ResidenceTable::others() const {
  std::map<uint32_t, Peer> alive;
  for (uint32_t index = std::min<uint64_t>(records().seats_used.load(), kSeats); index-- > 0;) {
    const Seat& seat = records().seats[index];
    const uint64_t name = seat.name.load();
    if (name != 0 && locks_.find_other({index, 1}))
      alive[index] = {name, 0, static_cast<int64_t>(seat.pid.load())};
  }
  return alive;
}

}  // namespace ipcrc
