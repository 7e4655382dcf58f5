#include "sleep/sleeper.h"

#include <algorithm>

namespace ipcrc {
namespace {

using ExtentList = std::vector<std::shared_ptr<Extent>>;

size_t size_of_all(std::span<const std::shared_ptr<Extent>> extents) {
  size_t bytes = 0;
  for (const auto& extent : extents) bytes += extent->range().size;
  return bytes;
}

template <class T>
void append(std::vector<T>& to, const std::vector<T>& more) {
  to.insert(to.end(), more.begin(), more.end());
}

// Hands out spans in the order of their addresses on the device, cut where the caller says.
class SpanQueue {
 public:
  explicit SpanQueue(std::span<const BackupSpan> spans) : rest_(spans.begin(), spans.end()) {
    std::ranges::sort(rest_, std::greater(), &BackupSpan::on_device);
  }

  template <class Take>
  void take_below(Address limit, Take take) {
    while (!rest_.empty() && rest_.back().on_device.start < limit) {
      BackupSpan& next = rest_.back();
      const size_t size = std::min(next.on_device.size, limit - next.on_device.start);
      take(BackupSpan{{next.on_device.start, size}, next.on_host, next.chunk});
      next = {{next.on_device.start + size, next.on_device.size - size},
              next.on_host + size,
              next.chunk};
      if (next.on_device.size == 0) rest_.pop_back();
    }
  }

 private:
  std::vector<BackupSpan> rest_;
};

}  // namespace

Sleeper::Sleeper(Heap& heap, ChunkSource chunks, MakeHasher make_hasher, SharingHooks& sharing)
    : heap_(heap),
      chunks_(chunks),
      sharing_(sharing),
      mover_(heap.driver(), std::move(make_hasher)) {}

Sleeper::Slept Sleeper::sleep(std::span<const SleepOrder> orders, const SleepLimits& limits) {
  Slept slept;
  auto lock = heap_.lock_extents();
  std::optional<Captures::Pause> pause = require_pause("sleep");
  std::vector<Falling> falling;
  falling.reserve(orders.size());
  ExtentList extents;
  Copier copies = mover_.copier();
  try {
    for (const auto [region, keep] : orders) {
      const std::vector<Range> asleep = sleeping_part(heap_, *region).kept;
      Falling& one =
          falling.emplace_back(Falling{region, start_sleep(heap_, *region, keep, limits)});
      append(extents, one.part.extents);
      slept.registered_bytes += one.part.registered_bytes;
      // Only now can nothing more be queued on the extents, or be copied into the chunks.
      wait_for_devices();
      if (!one.part.kept.empty()) one.runs = backup_of(*region).place(one.part.kept, asleep);
    }
    std::ranges::sort(extents, {}, &Extent::range);
    queue_backups(falling, extents, copies);
  } catch (...) {
    for (const Falling& one : falling) {
      for (const Extent* extent : one.part.exported) Heap::export_extents(extent->range());
      end_sleep(heap_, *one.region, one.part.extents);
      publish(*one.region);
    }
    throw;
  }

  // From here on only a broken device can fail, and its memory is lost anyway.
  std::vector<ExtentId> exported;
  for (Falling& one : falling) {
    for (const Extent* extent : one.part.exported) exported.push_back(extent->id());
    backup_of(*one.region).commit(std::move(one.runs));
    publish(*one.region, true);
  }
  for (const auto& extent : extents) {
    copies.await_point();
    std::shared_ptr<Backing> backing = extent->unback();
    if (limits.shared.contains(extent->id())) slept.shared[extent->id()] = std::move(backing);
  }
  copies.finish();
  slept.released_bytes = size_of_all(extents);
  pause.reset();
  lock.unlock();
  try {
    if (!exported.empty()) sharing_.extents_released(exported);
  } catch (const std::exception&) {
    // Peers keep their mappings until they end, which wastes memory and is safe.
  }
  return slept;
}

// Queues the copies, with a point behind those of each extent.
void Sleeper::queue_backups(std::span<Falling> falling,
                            std::span<const std::shared_ptr<Extent>> extents, Copier& copier) {
  std::vector<Chunk*> unpinned;
  for (const Falling& one : falling) {
    if (!one.runs.empty()) append(unpinned, backup_of(*one.region).unpinned_chunks());
  }
  size_t needed = 0;
  for (const Chunk* chunk : unpinned) needed += chunk->range().size;
  chunks_.require_room(needed);
  ChunkPinning pinning(unpinned);

  std::vector<BackupSpan> changes;
  for (Falling& one : falling) {
    if (!one.runs.empty()) append(changes, Backup::find_changes(one.runs, mover_.hasher()));
  }
  SpanQueue queue(changes);
  const auto copy_out = [&](const BackupSpan& span) {
    pinning.await(*span.chunk);
    copier.copy(span.on_host, span.on_device);
    copied_bytes_.fetch_add(span.on_device.size, std::memory_order_relaxed);
  };
  for (const auto& extent : extents) {
    queue.take_below(extent->range().end(), copy_out);
    copier.add_point();
  }
  queue.take_below(UINTPTR_MAX, copy_out);
}

size_t Sleeper::wake(std::span<const Region* const> regions, const SharedBackings& shared) {
  const auto lock = heap_.lock_extents();
  ExtentList extents;
  std::vector<BackupSpan> spans;
  for (const Region* region : regions) {
    const SleepingPart part = sleeping_part(heap_, *region);
    append(extents, part.extents);
    append(spans, backup_of(*region).spans_of(part.kept));
  }
  if (!extents.empty()) {
    const Captures::Pause pause = require_pause("wake");
    if (viewed_) wait_for_devices();
    std::ranges::sort(extents, {}, &Extent::range);
    size_t needed = 0;
    for (const auto& extent : extents)
      needed += shared.contains(extent->id()) ? 0 : extent->range().size;
    if (needed > 0 && !heap_.supply().may_have(needed)) return needed;
    if (!restore(extents, spans, shared)) return needed;
  }
  for (const Region* region : regions) {
    end_sleep(heap_, *region, extents);
    publish(*region, false);
  }
  viewed_ &= std::ranges::any_of(statuses(), [](const auto& entry) { return entry.second.asleep; });
  return 0;
}

// Maps each extent while the one before it is being filled.
bool Sleeper::restore(std::span<const std::shared_ptr<Extent>> extents,
                      std::span<const BackupSpan> spans, const SharedBackings& shared) {
  const auto undo = [&] {
    for (const auto& extent : extents) extent->unback();
  };
  try {
    SpanQueue queue(spans);
    Copier copies = mover_.copier();
    const auto copy_in = [&](const BackupSpan& span) {
      copies.copy(span.on_device.start, {span.on_host, span.on_device.size});
    };
    size_t backed = 0;
    for (; backed < extents.size(); ++backed) {
      Extent& extent = *extents[backed];
      if (const auto given = shared.find(extent.id()); given != shared.end()) {
        extent.back_as_before(given->second);
      } else if (std::shared_ptr<Backing> backing =
                     heap_.supply().make_backing(extent.range().size)) {
        extent.back(std::move(backing));
      } else {
        break;
      }
      queue.take_below(extent.range().end(), copy_in);
    }
    if (backed == extents.size()) queue.take_below(UINTPTR_MAX, copy_in);
    copies.finish();
    if (backed == extents.size()) return true;
  } catch (...) {
    undo();
    throw;
  }
  undo();
  return false;
}

void Sleeper::drop_backups() {
  const auto lock = heap_.lock_extents();
  const Captures::Pause pause = require_pause("drop_backups");
  for (auto& [region, backup] : backups_) {
    backup.keep_only(sleeping_part(heap_, *region).kept);
    publish(*region);
  }
}

Backup::View Sleeper::view(Range bytes) {
  const auto lock = heap_.lock_extents();
  const std::optional<SleepOfBlock> block = sleep_at(bytes.start);
  if (!block)
    throw std::invalid_argument("this tensor's memory has been freed, so it has no backup.");
  const std::string tag = std::string("region '") + block->region->tag + "'";
  if (block->sleep == Sleep::kAwake) {
    throw std::invalid_argument(
        "this tensor, of " + tag +
        ", is awake, so use it as it is. A tensor stays awake if it was made "
        "after the sleep, is classic, or lies in the same extent as registered memory.");
  }
  std::optional<Backup::View> view;
  if (block->sleep != Sleep::kLost) view = backup_of(*block->region).view(bytes);
  if (!view) {
    throw std::invalid_argument("this tensor has no backup, because " + tag +
                                " went to sleep with keep=False. Wake it, and then fill it.");
  }
  viewed_ = true;
  return *view;
}

std::optional<Backup::View> Sleeper::view_of_last_sleep(Range bytes) {
  const auto lock = heap_.lock_extents();
  const std::optional<SleepOfBlock> block = sleep_at(bytes.start);
  if (!block || statuses()[block->region].asleep) return std::nullopt;
  return backup_of(*block->region).view(bytes);
}

std::map<const Region*, Sleeper::Status> Sleeper::statuses() {
  std::lock_guard lock(statuses_mutex_);
  return statuses_;
}

void Sleeper::publish(const Region& region, std::optional<bool> asleep) {
  const size_t backup_bytes = backup_of(region).bytes();
  std::lock_guard lock(statuses_mutex_);
  Status& status = statuses_[&region];
  status = {asleep.value_or(status.asleep), backup_bytes};
}

Captures::Pause Sleeper::require_pause(const char* call) {
  Captures::Pause pause = heap_.pause_captures();
  if (pause && !is_capturing(current_stream(heap_.driver()))) return pause;
  throw std::runtime_error(std::string(call) +
                           "() waits for the GPU, which would break the CUDA graph that is being "
                           "captured there. Call it before the capture begins, or after it ends.");
}

// A peer's kernels may use this device's memory too.
void Sleeper::wait_for_devices() {
  Driver& own = heap_.driver();
  if (own.streams() == nullptr) return;
  own.streams()->synchronize();
  for (Driver* peer : own.peers()) peer->streams()->synchronize_beside_captures();
}

Backup& Sleeper::backup_of(const Region& region) {
  return backups_.try_emplace(&region, chunks_).first->second;
}

}  // namespace ipcrc
