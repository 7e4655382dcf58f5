#include "sleep/chunks.h"

#include <sys/mman.h>

#include <algorithm>

#include "os/background_thread.h"

namespace ipcrc {
namespace {

// Each fills its chunk on several threads more. With three, one can be in the driver while the
// others keep the cores busy.
constexpr size_t kMostPinningThreads = 3;

[[noreturn]] void fail_to_pin(const std::string& obstacle) {
  throw NoRoom("Host out of memory. " + obstacle +
               " Nothing has been put to sleep. Give the process more host memory, call "
               "drop_backups(), or sleep with keep=False where the contents may be lost.");
}

}  // namespace

void ChunkSource::require_room(size_t bytes) const {
  if (bytes == 0 || memory.has_room_for(bytes)) return;
  const Capacity left = memory.capacity();
  fail_to_pin("The backup needs " + format_size(bytes) + " more, and only " +
              format_size(left.free) + " is available of " + format_size(left.total) + ".");
}

Chunk::Chunk(ChunkSource source, size_t size, MakeBacking make)
    : source_(source),
      make_(std::move(make)),
      reservation_(Reservation::make(source.addresses, round_up(size, kHugePage), kHugePage)) {
  if (!reservation_) fail_to_pin("The backup's addresses have run out (is `ulimit -v` set?).");
  range_ = {reservation_->range().start, round_up(size, source.memory.granularity())};
}

void Chunk::pin() {
  std::string obstacle = "the memory ran out";
  try {
    if (std::unique_ptr<Backing> backing = make_ ? make_() : source_.memory.create(range_.size)) {
      extent_.emplace(range_, std::move(backing));
      // A forked child, such as a DataLoader's worker, would keep the pages after we free them.
      ::madvise(pointer_at(range_.start), range_.size, MADV_DONTFORK);
      return;
    }
  } catch (const std::runtime_error& error) {
    obstacle = error.what();
  }
  fail_to_pin("Tried to pin " + format_size(range_.size) + " for a backup, and " + obstacle + ".");
}

void Chunk::pass_to_children() {
  ::madvise(pointer_at(range_.start), range_.size, MADV_DOFORK);
}

ChunkPinning::ChunkPinning(const std::vector<Chunk*>& chunks) {
  for (Chunk* chunk : chunks) {
    results_[chunk] = tasks_.emplace_back([chunk] { chunk->pin(); }).get_future();
  }
  const size_t wanted = std::min({chunks.size(), usable_cores(), kMostPinningThreads});
  threads_.reserve(wanted);
  try {
    while (threads_.size() < wanted) {
      threads_.push_back(start_background_thread("ipcrc-backup", [this] { pin_chunks(); }));
    }
  } catch (const std::system_error&) {
    if (threads_.empty()) pin_chunks();
  }
}

ChunkPinning::~ChunkPinning() {
  next_.store(tasks_.size(), std::memory_order_relaxed);
  for (std::thread& thread : threads_) thread.join();
}

void ChunkPinning::pin_chunks() {
  for (size_t at; (at = next_.fetch_add(1, std::memory_order_relaxed)) < tasks_.size();)
    tasks_[at]();
}

void ChunkPinning::await(const Chunk& chunk) {
  if (auto result = results_.extract(&chunk)) result.mapped().get();
}

}  // namespace ipcrc
