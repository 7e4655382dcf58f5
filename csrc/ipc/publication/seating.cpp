#include "ipc/publication/seating.h"

namespace ipcrc {
namespace {

bool is_pending(const PublicationFile::Lane& lane) {
  return lane.done.load() < lane.issued.load();
}

bool has_pending_write(const PublicationFile::Lane& lane) {
  return lane.done.load() < lane.write.load();
}

}  // namespace

Seating::Seating(std::unique_ptr<PublicationFile> file, const Peer& self) : file_(std::move(file)) {
  std::lock_guard lock(mutex_);
  while (!try_to_clear(index_)) {
    if (++index_ < PublicationFile::kSeats) continue;
    throw ShareError(ShareError::Kind::kOther,
                     "this publication is open " + std::to_string(PublicationFile::kSeats) +
                         " times, which is the limit. Attach once in each process, and close what "
                         "is no longer used.");
  }
  raise_to(file_->records().seats_used, index_ + 1);
  seat().identity = ProcessWatch::Identity::of_this_process();
  seat().is_open.store(1);
  seat().name.store(self.name);
}

// A mapping that a GPU has attached outlives this, and would keep the lock.
Seating::~Seating() {
  if (!has_own_fences()) seat().name.store(0);
  file_->locks().unlock({index_, 1});
}

// If it returns true, the seat is free and we have its lock.
bool Seating::try_to_clear(uint32_t index) {
  if (!file_->locks().try_lock({index, 1}, ByteLocks::Mode::kExclusive)) return false;
  PublicationFile::Records& records = file_->records();
  Seat& seat = records.seats[index];
  const uint64_t name = seat.name.load();
  if (name == 0) return true;

  const bool had_work = seat.readers.load() != 0 || records.writer.load() == index + 1 ||
                        std::ranges::any_of(seat.lanes, is_pending);
  try {
    if (had_work && records.is_on_gpu &&
        !dying_.try_emplace(name, seat.identity, name).first->second.gone()) {
      file_->locks().unlock({index, 1});
      return false;
    }
  } catch (...) {
    file_->locks().unlock({index, 1});
    throw;
  }
  dying_.erase(name);
  for (Lane& lane : seat.lanes) {
    // A later version was never made: the writer has died just before it would have counted it.
    if (has_pending_write(lane) && lane.version.load() <= file_->version()) {
      raise_to(file_->records().lost, lane.version.load() + 1);
    }
    raise_to(lane.done, lane.issued.load());
    raise_to(lane.issued, lane.done.load());
  }
  seat.readers.store(0);
  seat.waiting.store(0);
  uint64_t writer = index + 1;
  file_->records().writer.compare_exchange_strong(writer, 0);
  seat.name.store(0);
  file_->records().event.notify_all();
  return true;
}

void Seating::reap() {
  std::lock_guard lock(mutex_);
  const std::span<Seat> seats = file_->seats();
  for (uint32_t index = 0; index < seats.size(); ++index) {
    if (index != index_ && seats[index].name.load() != 0 && try_to_clear(index))
      file_->locks().unlock({index, 1});
  }
  // Another member may have cleared a seat first.
  std::erase_if(dying_, [&](const auto& entry) {
    return std::ranges::none_of(seats, [&](Seat& seat) { return seat.name.load() == entry.first; });
  });
}

Address Seating::address_for(Driver& driver, const Word& word) {
  void* const start = file_->memory()->as<void>();
  auto attachment = attachments_.find(&driver);
  if (attachment == attachments_.end()) {
    const Address address = driver.streams()->attach(start, PublicationFile::kBytes);
    attachment = attachments_.emplace(&driver, address).first;
  }
  return attachment->second + (address_of(&word) - address_of(start));
}

bool Seating::fence(Stream stream, std::optional<uint64_t> version) {
  Streams& streams = *stream.driver->streams();
  if (streams.state(stream.handle) == Streams::State::kIdle) return false;
  const std::pair key(&streams, streams.id(stream.handle));
  std::lock_guard lock(queuing_mutex_);
  const std::span lanes(seat().lanes);
  size_t index = std::ranges::find(followed_, key) - followed_.begin();
  if (index == lanes.size()) index = std::ranges::find_if_not(lanes, is_pending) - lanes.begin();
  // With no lane free, the stream takes one over, behind the one that has it.
  const bool takes_over = index == lanes.size();
  Lane& lane = lanes[takes_over ? index = 0 : index];
  const Address done = address_for(*stream.driver, lane.done);
  const uint64_t value = lane.issued.load() + 1;
  if (takes_over) streams.wait_word(stream.handle, done, value - 1);
  followed_[index] = key;
  if (version) {
    if (!has_pending_write(lane)) lane.unfinished.store(*version);
    streams.write_word(stream.handle, address_for(*stream.driver, lane.unfinished), *version + 1);
  }
  // Queued first, so that nobody waits for a fence that could not be. The caller still has its
  // turn, so if it dies in between, the others wait until it is gone.
  streams.write_word(stream.handle, done, value);
  lane.issued.store(value);
  if (!version) return true;
  lane.version.store(*version);
  lane.write.store(value);
  return true;
}

bool Seating::hold_back(Stream stream, bool behind_all) {
  bool any = false;
  for (Seat& seat : file_->seats()) {
    for (Lane& lane : seat.lanes) {
      const uint64_t value = (behind_all ? lane.issued : lane.write).load();
      if (lane.done.load() >= value) continue;
      {
        std::lock_guard lock(mutex_);
        awaited_[&lane.done] = std::max(awaited_[&lane.done], value);
      }
      std::lock_guard lock(queuing_mutex_);
      const Address done = address_for(*stream.driver, lane.done);
      stream.driver->streams()->wait_word(stream.handle, done, value);
      any = true;
    }
  }
  return any;
}

int64_t Seating::oldest_unfinished_write() const {
  int64_t oldest = INT64_MAX;
  for (const Seat& seat : file_->seats()) {
    for (const Lane& lane : seat.lanes) {
      if (!has_pending_write(lane)) continue;
      // A writer may stay ahead of its stream for ever, so its last version alone will not do.
      // These loads are in the reverse order of the stores in fence().
      const uint64_t last = lane.version.load();
      const uint64_t issued = lane.issued.load();
      const uint64_t first = lane.done.load() + 1 == issued ? last : lane.unfinished.load();
      oldest = std::min(oldest, static_cast<int64_t>(first));
    }
  }
  return oldest;
}

bool Seating::has_dying_writer() const {
  const std::span<Seat> seats = file_->seats();
  for (uint32_t index = 0; index < seats.size(); ++index) {
    if (index != index_ && std::ranges::any_of(seats[index].lanes, has_pending_write) &&
        !file_->locks().find_other({index, 1})) {
      return true;
    }
  }
  return false;
}

bool Seating::has_own_fences() const {
  return std::ranges::any_of(seat().lanes, is_pending);
}

bool Seating::is_busy() {
  std::lock_guard lock(mutex_);
  std::erase_if(awaited_, [](const auto& entry) { return entry.first->load() >= entry.second; });
  return !awaited_.empty() || has_own_fences();
}

Seating::Attached Seating::attached() {
  std::lock_guard lock(queuing_mutex_);
  return attachments_.empty() ? Attached() : Attached{file_->memory(), attachments_.begin()->first};
}

}  // namespace ipcrc
