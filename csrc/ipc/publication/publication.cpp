#include "ipc/publication/publication.h"

#include "os/background_thread.h"
#include "os/interrupt.h"
#include "os/report.h"

namespace ipcrc {
namespace {

// Waking a thread takes longer than a whole turn, so a waiter first polls, if there are cores to
// spare.
constexpr Duration kSpinTime = std::chrono::microseconds(200);
// How long a writer lets those go first who have waited for the write before it.
constexpr Duration kCourtesy = std::chrono::milliseconds(2);

}  // namespace

Publication::Publication(Publications& all, std::unique_ptr<PublicationFile> file,
                         Contents contents)
    : all_(all), seating_(all.add(std::move(file))), contents_(std::move(contents)) {
  for (const auto& ref : contents_.refs) {
    Driver* driver = &ref->driver();
    if (driver->streams() && std::ranges::count(gpus_, driver) == 0) gpus_.push_back(driver);
  }
}

Publication::~Publication() {
  close();
  if (!all_.loop().inherited()) all_.remove(*seating_);
}

void Publication::write_first_version() {
  for (const Stream stream : current_streams()) seating_->fence(stream, 0);
  records().losses.store(losses());
}

void Publication::listen(const NameKey& key, std::vector<Socket> sockets) {
  all_.listen(seating_, key, std::move(sockets));
}

void Publication::close() noexcept {
  if (all_.loop().inherited() || closed_.exchange(true, std::memory_order_relaxed)) return;
  all_.stop_listening(seating_.get());
  seating_->seat().is_open.store(0);
  records().event.notify_all();
  losses_at_close_.store(losses());
  std::unique_lock lock(mutex_);
  const Contents dropped = std::move(contents_);
  const StreamSet used = std::move(used_streams_);
  lock.unlock();
  try {
    // The memory must outlast the work of every turn, and a drop knows only the current stream.
    for (const Stream stream : used) {
      for (const auto& ref : dropped.refs) {
        if (&ref->driver() == stream.driver) ref->record_stream(stream);
      }
    }
  } catch (const std::bad_alloc&) {
  }
}

void Publication::require_open() const {
  if (closed_.load(std::memory_order_relaxed)) throw closed_publication();
}

template <class Done>
bool Publication::wait(Time deadline, Done done) {
  if (done()) return true;
  static const Duration spin_time = usable_cores() >= 4 ? kSpinTime : Duration::zero();
  const Time began = Clock::now();
  for (Time checked = began, changed = began;;) {
    const uint32_t seen = records().event.changes();
    if (done()) return true;
    const Time now = Clock::now();
    if (now >= deadline || now - checked >= kInterruptStep) {
      seating_->reap();
      if (now >= deadline) return done();
      all_.loop().run_signal_handlers();
      checked = now;
    }
    if (now - changed < spin_time) continue;
    // A stream that passes a fence wakes nobody.
    const bool polls = seating_->oldest_unfinished_write() != INT64_MAX;
    const Duration step =
        polls ? std::min((now - began) / 8, EventLoop::kPollStep) : kInterruptStep;
    records().event.wait(seen, std::min(step, deadline - now));
    if (records().event.changes() != seen) changed = Clock::now();
  }
}

template <class Done>
bool Publication::wait_while_open(Time deadline, Done done) {
  return wait(deadline, [&] {
    require_open();
    return done();
  });
}

template <class Done>
bool Publication::wait_for_turn(Time deadline, Done done) {
  if (done()) return false;
  Word& waiting = seating_->seat().waiting;
  const auto stop_waiting = [&](Word*) {
    if (all_.loop().inherited()) return;
    waiting.fetch_sub(1);
    records().event.notify_all();
  };
  waiting.fetch_add(1);
  const std::unique_ptr<Word, decltype(stop_waiting)> counted(&waiting, stop_waiting);
  if (wait_while_open(deadline, done)) return true;

  std::string others;
  for (size_t index = 0; const Seat& seat : seating_->file().seats()) {
    if (records().writer.load() == ++index && index != seating_->index() + 1)
      others += ", process " + std::to_string(seat.identity.pid) + " is writing or about to";
    if (seat.readers.load() != 0)
      others += ", process " + std::to_string(seat.identity.pid) + " is reading";
  }
  throw ShareError(ShareError::Kind::kTimeout,
                   "the time ran out while waiting for a turn with this publication" + others +
                       ". Nothing has changed. Try again, or give a longer timeout.");
}

// A reader counts itself and then looks for a writer, and a writer does the reverse. So at least
// one sees the other.
bool Publication::try_to_read(bool nested) {
  if (!nested && records().writer.load() != 0) return false;
  seating_->seat().readers.fetch_add(1);
  if (nested || records().writer.load() == 0) return true;
  seating_->seat().readers.fetch_sub(1);
  records().event.notify_all();
  return false;
}

std::unique_ptr<Publication::Turn> Publication::read(Time deadline) {
  std::unique_ptr<Turn> turn(new Turn(shared_from_this(), /*writes=*/false));
  std::vector<Stream> streams = current_streams();
  wait_for_turn(deadline, [&] { return turn->claim_.entered = try_to_read(turn->nested_); });
  wait_for_turn(deadline, [&] { return has_no_dying_writer(); });
  require_whole();
  hold_back(streams, /*behind_all=*/false);
  turn->streams_ = std::move(streams);
  turn->version_ = version();
  return turn;
}

std::unique_ptr<Publication::Turn> Publication::write(Time deadline) {
  // Those who wait for a new version take longer to wake than a short write takes.
  records().event.notify_all();
  std::unique_ptr<Turn> turn(new Turn(shared_from_this(), /*writes=*/true));
  std::vector<Stream> streams = current_streams();
  const auto no_seat_has = [this](Word Seat::* count) {
    return std::ranges::none_of(seating_->file().seats(),
                                [&](Seat& one) { return (one.*count).load(); });
  };
  wait_while_open(std::min(deadline, Clock::now() + kCourtesy),
                  [&] { return records().writer.load() != 0 || no_seat_has(&Seat::waiting); });
  // From the first step on no new reader enters, so readers can't starve it.
  bool waited = wait_for_turn(deadline, [&] {
    uint64_t nobody = 0;
    return turn->claim_.entered =
               records().writer.compare_exchange_strong(nobody, seating_->index() + 1);
  });
  waited |= wait_for_turn(deadline, [&] { return no_seat_has(&Seat::readers); });
  // Ctrl-C also ends the readers. Were it raised after this call, it would leave a write incomplete
  // that had not begun.
  if (waited) all_.loop().run_signal_handlers();
  hold_back(streams, /*behind_all=*/true);
  turn->streams_ = std::move(streams);
  turn->version_ = records().state.fetch_or(1) / 2;
  return turn;
}

bool Publication::wait_newer(int64_t version, Time deadline) {
  return wait_while_open(deadline, [&] {
    const auto newest = static_cast<int64_t>(this->version());
    // In this order: a survivor calls a write lost before it lets the fence pass.
    const int64_t finished = std::min(newest, seating_->oldest_unfinished_write() - 1);
    return finished > version && static_cast<int64_t>(records().lost.load()) != finished + 1;
  });
}

// Only once such a writer is gone is it known whether its kernels have finished.
bool Publication::has_no_dying_writer() {
  if (!seating_->has_dying_writer()) return true;
  seating_->reap();
  return false;
}

void Publication::require_whole() {
  const uint64_t state = records().state.load();
  const uint64_t while_open = losses();
  const bool was_lost = std::max(while_open, losses_at_close_.load()) > records().losses.load();
  const char* cause =
      state % 2 != 0 ? "its writer has died, or has raised an exception, inside writing()"
      : records().lost.load() == state / 2 + 1 ? "its writer has died before its kernels were done"
      : was_lost ? "its contents were lost in a sleep, as with keep=False"
                 : nullptr;
  if (cause == nullptr) return;
  throw ShareError(ShareError::Kind::kIncompleteUpdate,
                   "this publication is not whole, because " + std::string(cause) +
                       ". Write all of it again, or wait for that with wait_newer(" +
                       std::to_string(state / 2) + ").");
}

uint64_t Publication::losses(uint64_t (Residence::*count)() const) {
  uint64_t sum = 0;
  std::lock_guard lock(mutex_);
  for (const ResidencePtr& residence : contents_.residences) sum += (*residence.*count)();
  return sum;
}

void Publication::warn_of_overlapping_reads() {
  if (warned_.exchange(true, std::memory_order_relaxed)) return;
  report(
      "one thread's reading() blocks overlap, as when tasks await inside them. They count as one "
      "turn, and no writer gets in until all have ended. Don't await or yield inside reading().");
}

std::vector<Stream> Publication::current_streams() const {
  std::vector<Stream> streams;
  for (Driver* gpu : gpus_) {
    if (!is_capturing(streams.emplace_back(current_stream(*gpu)))) continue;
    throw ShareError(
        ShareError::Kind::kOther,
        "a graph can't capture reading() or writing(), since each turn waits for other "
        "work. Put them around the graph's replay.");
  }
  return streams;
}

void Publication::fence(Stream stream, std::optional<uint64_t> version) {
  if (!seating_->fence(stream, version) || !stream.lasts) return;
  std::lock_guard lock(mutex_);
  used_streams_.add(stream);
}

void Publication::hold_back(std::span<const Stream> streams, bool behind_all) {
  for (const Stream stream : streams) {
    if (seating_->hold_back(stream, behind_all)) all_.watch();
  }
}

Publication::Turn::Turn(std::shared_ptr<Publication> publication, bool writes)
    : publication_(std::move(publication)),
      claim_{publication_->records().id, writes},
      nested_((publication_->require_open(), publication_->all_.enter(claim_))) {}

Publication::Turn::~Turn() {
  try {
    leave(/*complete=*/false);
  } catch (const std::exception&) {
    // The device is broken. The turn has ended all the same.
  }
}

void Publication::Turn::end(bool succeeded) {
  try {
    // Its streams may have waited for a writer that has died since.
    if (succeeded && !claim_.writes && !left_) {
      publication_->wait(kNever, [&] { return publication_->has_no_dying_writer(); });
      publication_->require_whole();
    }
  } catch (...) {
    leave(/*complete=*/false);
    throw;
  }
  leave(succeeded);
  if (outlived_) publication_->warn_of_overlapping_reads();
}

void Publication::Turn::leave(bool complete) {
  Publication& self = *publication_;
  if (std::exchange(left_, true) || self.all_.loop().inherited()) return;
  const auto end_turn = [&](Turn*) {
    if (claim_.entered && claim_.writes) self.records().writer.store(0);
    if (claim_.entered && !claim_.writes) self.seating_->seat().readers.fetch_sub(1);
    self.records().event.notify_all();
    outlived_ = self.all_.leave(claim_) && !nested_;
  };
  const std::unique_ptr<Turn, decltype(end_turn)> ending(this, end_turn);
  complete &= claim_.writes;
  const auto version = complete ? std::optional(version_ + 1) : std::nullopt;
  if (!streams_.empty()) {
    // The program may have switched streams inside, and may then have destroyed the first.
    const std::vector<Stream> current = self.current_streams();
    for (size_t i = 0; i < current.size(); ++i) {
      self.fence(current[i], version);
      if (streams_[i] != current[i] && streams_[i].lasts) self.fence(streams_[i], version);
    }
  }
  if (!complete) return;
  // If the writer has fallen asleep in its turn, a loss since then has taken what it wrote.
  raise_to(self.records().losses, self.losses(&Residence::losses_when_awake));
  self.records().state.store(*version * 2);
}

}  // namespace ipcrc
