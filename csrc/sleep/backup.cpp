#include "sleep/backup.h"

#include <algorithm>
#include <set>

namespace ipcrc {
namespace {

// Joins neighbours while the result is no larger than `largest`.
std::vector<Range> join_neighbours(std::span<const Range> ranges, size_t largest) {
  std::vector<Range> joined;
  for (const Range range : ranges) {
    if (!joined.empty() && joined.back().end() == range.start &&
        joined.back().size + range.size <= largest) {
      joined.back().size += range.size;
    } else {
      joined.push_back(range);
    }
  }
  return joined;
}

BackupSpan part_of(const BackupSpan& whole, Range part) {
  const Address start = std::max(part.start, whole.on_device.start);
  const Address end = std::min(part.end(), whole.on_device.end());
  return {{start, end - start}, whole.on_host + (start - whole.on_device.start), whole.chunk};
}

// The last run that starts at or before `address`, or else the first.
template <class RunMap>
auto run_from(RunMap& runs, Address address) {
  const auto after = runs.upper_bound(address);
  return after == runs.begin() ? after : std::prev(after);
}

}  // namespace

size_t Backup::bytes() const {
  size_t total = 0;
  for (const Chunk& chunk : chunks_) total += chunk.is_pinned() ? chunk.range().size : 0;
  return total;
}

Backup::RunMap Backup::runs_within(std::span<const Range> blocks) const {
  RunMap within;
  for (const BackupSpan& place : spans_of(blocks)) {
    const Run& whole = run_from(runs_, place.on_device.start)->second;
    within[place.on_device.start] = whole.place.on_device == place.on_device ? whole : Run{place};
  }
  return within;
}

Backup::Runs Backup::place(std::span<const Range> blocks, std::span<const Range> asleep) {
  RunMap earlier = std::exchange(runs_, runs_within(asleep));
  Runs runs;
  for (const Range range : join_neighbours(blocks, kUsualSize)) {
    const auto same = earlier.find(range.start);
    const bool found = same != earlier.end() && same->second.place.on_device == range;
    runs.push_back(found ? std::move(same->second) : Run{{range, 0, nullptr}});
  }
  place_in_gaps(runs);
  free_unused_chunks(runs);
  place_in_new_chunks(runs);
  return runs;
}

// The largest run first, each in the smallest gap that has room, so that whole chunks come free.
void Backup::place_in_gaps(Runs& runs) {
  std::map<Address, size_t> taken;
  std::vector<BackupSpan*> unplaced;
  for (const auto& [start, run] : runs_) taken[run.place.on_host] = run.place.on_device.size;
  for (Run& run : runs) {
    if (run.place.chunk != nullptr) taken[run.place.on_host] = run.place.on_device.size;
    if (run.place.chunk == nullptr) unplaced.push_back(&run.place);
  }

  std::multimap<size_t, std::pair<Address, Chunk*>> gaps;
  for (Chunk& chunk : chunks_) {
    // An old view must not be able to write to another tensor's backup.
    if (!chunk.is_pinned() || !chunk.viewers.expired()) continue;
    Address start = chunk.range().start;
    for (auto next = taken.lower_bound(start);
         next != taken.end() && next->first < chunk.range().end(); ++next) {
      if (next->first > start) gaps.insert({next->first - start, {start, &chunk}});
      start = next->first + next->second;
    }
    gaps.insert({chunk.range().end() - start, {start, &chunk}});
  }

  std::ranges::sort(unplaced, std::greater(),
                    [](const BackupSpan* one) { return one->on_device.size; });
  for (BackupSpan* place : unplaced) {
    const size_t size = place->on_device.size;
    const auto found = gaps.lower_bound(size);
    if (found == gaps.end()) continue;
    auto gap = gaps.extract(found);
    std::tie(place->on_host, place->chunk) = gap.mapped();
    gap.key() -= size;
    gap.mapped().first += size;
    gaps.insert(std::move(gap));
  }
}

// In the order of addresses, which is that of the copies, so they can follow the pinning.
void Backup::place_in_new_chunks(Runs& runs) {
  std::vector<BackupSpan*> waiting;
  size_t size = 0;
  const auto make_chunk = [&] {
    if (waiting.empty()) return;
    Chunk& chunk = chunks_.emplace_back(source_, std::exchange(size, 0));
    Address next = chunk.range().start;
    for (BackupSpan* place : std::exchange(waiting, {})) {
      *place = {place->on_device, std::exchange(next, next + place->on_device.size), &chunk};
    }
  };
  for (Run& run : runs) {
    if (run.place.chunk != nullptr) continue;
    if (size + run.place.on_device.size > kUsualSize) make_chunk();
    waiting.push_back(&run.place);
    size += run.place.on_device.size;
  }
  make_chunk();
}

void Backup::free_unused_chunks(const Runs& placed) {
  std::set<const Chunk*> used;
  for (const auto& [start, run] : runs_) used.insert(run.place.chunk);
  for (const Run& run : placed) used.insert(run.place.chunk);
  chunks_.remove_if(
      [&](const Chunk& chunk) { return !used.contains(&chunk) && chunk.viewers.expired(); });
}

std::vector<Chunk*> Backup::unpinned_chunks() {
  std::vector<Chunk*> unpinned;
  for (Chunk& chunk : chunks_) {
    if (!chunk.is_pinned()) unpinned.push_back(&chunk);
  }
  return unpinned;
}

std::vector<BackupSpan> Backup::find_changes(Runs& runs, Hasher* hasher) {
  std::vector<Range> parts;
  for (const Run& run : runs) {
    const Range whole = run.place.on_device;
    for (Address start = whole.start; start < whole.end(); start += Hasher::kLargestPart) {
      parts.push_back({start, std::min(Hasher::kLargestPart, whole.end() - start)});
    }
  }
  const std::vector<Digest> digests = hasher ? hasher->digests_of(parts) : std::vector<Digest>();

  std::vector<BackupSpan> changes;
  size_t first = 0;
  for (Run& run : runs) {
    const size_t count =
        round_up(run.place.on_device.size, Hasher::kLargestPart) / Hasher::kLargestPart;
    const auto now = hasher ? std::span(digests).subspan(first, count) : std::span<const Digest>();
    std::vector<Range> changed;
    for (size_t i = 0; i < count; ++i) {
      if (now.empty() || run.digests.empty() || run.digests[i] != now[i])
        changed.push_back(parts[first + i]);
    }
    for (const Range range : join_neighbours(changed, SIZE_MAX))
      changes.push_back(part_of(run.place, range));
    run.digests.assign(now.begin(), now.end());
    // A view that is still alive may be written at any time.
    if (!run.place.chunk->viewers.expired()) run.digests.clear();
    first += count;
  }
  return changes;
}

void Backup::commit(Runs runs) {
  for (Run& run : runs) runs_.emplace(run.place.on_device.start, std::move(run));
}

std::vector<BackupSpan> Backup::spans_of(std::span<const Range> blocks) const {
  std::vector<BackupSpan> spans;
  for (const Range range : join_neighbours(blocks, SIZE_MAX)) {
    for (auto run = run_from(runs_, range.start); run != runs_.end() && run->first < range.end();
         ++run) {
      const BackupSpan& whole = run->second.place;
      if (whole.on_device.end() > range.start) spans.push_back(part_of(whole, range));
    }
  }
  return spans;
}

std::optional<Backup::View> Backup::view(Range bytes) {
  const auto found = run_from(runs_, bytes.start);
  if (found == runs_.end() || !found->second.place.on_device.contains(bytes)) return std::nullopt;
  Run& run = found->second;
  run.digests.clear();
  run.place.chunk->pass_to_children();
  std::shared_ptr<void> token = run.place.chunk->viewers.lock();
  if (!token) run.place.chunk->viewers = token = std::make_shared<char>();
  return View{part_of(run.place, bytes).on_host, std::move(token)};
}

void Backup::keep_only(std::span<const Range> asleep) {
  runs_ = runs_within(asleep);
  free_unused_chunks({});
}

}  // namespace ipcrc
