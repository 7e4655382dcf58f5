#include "torch/allocator/history.h"

#include <algorithm>

#include "torch/devices.h"

namespace ipcrc {
namespace {

// Gives a function that copies an entry, with its time in microseconds since the epoch.
auto dater(c10::ApproximateClockToUnixTimeConverter& clock) {
  return [to_nanoseconds = clock.makeConverter()](auto entry) {
    entry.time_.t_ = to_nanoseconds(entry.time_.approx_t_) / 1000;
    return entry;
  };
}

}  // namespace

History& History::get() {
  static History* const history = new History(/*pinned=*/false);
  return *history;
}

History& History::of_pinned_memory() {
  static History* const history = new History(/*pinned=*/true);
  return *history;
}

Journal& History::journal() const {
  return pinned_ ? runtime().pinned_journal() : runtime().journal();
}

std::vector<std::string>& History::compile_contexts() {
  thread_local std::vector<std::string> contexts;
  return contexts;
}

std::string& History::user_metadata() {
  thread_local std::string metadata;
  return metadata;
}

void History::configure(bool enabled, cca::CreateContextFn recorder, size_t most_entries,
                        cca::RecordContext when, bool clear,
                        const std::vector<std::string>& skipped) {
  TORCH_CHECK(when == cca::RecordContext::NEVER || recorder, "recording stacks needs a recorder");
  std::vector<cca::TraceEntry::Action> actions;
  for (const std::string& name : skipped) {
    actions.push_back(c10::CachingDeviceAllocator::parseTraceEntryAction(name));
  }
  journal().flush();
  std::lock_guard lock(mutex_);
  skipped_ = std::move(actions);
  most_entries_ = std::max<size_t>(most_entries, 1);
  if (recorder != nullptr) recorder_ = recorder;
  when_ = enabled ? when : cca::RecordContext::NEVER;
  enabled_ = enabled;
  if (clear || !enabled) {
    entries_.clear();
    annotations_.clear();
  }
  attach_if_needed();
}

void History::add_tracker(cca::AllocatorTraceTracker tracker) {
  std::lock_guard lock(mutex_);
  trackers_.push_back(std::move(tracker));
  journal().note_tracker();
  attach_if_needed();
}

void History::add_segment_tracker(cca::AllocatorTraceTracker tracker) {
  std::lock_guard lock(mutex_);
  segment_trackers_.push_back(std::move(tracker));
  journal().attach_for_segments(*this);
}

void History::attach_if_needed() {
  journal().attach(enabled() || !trackers_.empty() ? this : nullptr);
}

Stack History::capture_stack(Occasion occasion) {
  const auto needed =
      occasion == Occasion::kAllocate ? cca::RecordContext::STATE : cca::RecordContext::ALL;
  return when_.load() >= needed ? recorder_.load()() : nullptr;
}

std::shared_ptr<void> History::capture_moment() {
  return std::make_shared<Moment>();
}

void History::trace(const TraceEvent& event) {
  using Entry = cca::TraceEntry;
  // In the order of TraceEvent::Action.
  static constexpr Entry::Action kActions[] = {
      Entry::ALLOC,        Entry::FREE_REQUESTED, Entry::FREE_COMPLETED, Entry::SEGMENT_ALLOC,
      Entry::SEGMENT_FREE, Entry::SEGMENT_MAP,    Entry::SEGMENT_UNMAP};
  const c10::Device device = device_of(*event.stream.driver);
  if (!device.is_cuda() && !pinned_) return;
  add(kActions[static_cast<size_t>(event.action)], pinned_ ? kHost : device.index(), event.range,
      pinned_ ? nullptr : event.stream.handle, event.pool, event.stack,
      *static_cast<const Moment*>(event.moment.get()));
}

void History::add(cca::TraceEntry::Action action, c10::DeviceIndex device, Range range,
                  void* stream, PoolId pool, const Stack& stack, const std::string& metadata) {
  journal().flush();
  add(action, device, range, stream, pool, stack, Moment{.metadata = metadata});
}

void History::add(cca::TraceEntry::Action action, c10::DeviceIndex device, Range range,
                  void* stream, PoolId pool, const Stack& stack, const Moment& moment) {
  cca::TraceEntry entry(action, device, range.start, range.size, stream, pool, moment.time,
                        when_.load() >= cca::RecordContext::ALLOC ? context_of(stack) : nullptr,
                        moment.compile_context, moment.metadata);
  std::lock_guard lock(mutex_);
  for (const auto& tracker : trackers_) tracker(entry);
  if (action == cca::TraceEntry::SEGMENT_ALLOC || action == cca::TraceEntry::SEGMENT_FREE) {
    for (const auto& tracker : segment_trackers_) tracker(entry);
  }
  if (!enabled() || std::ranges::count(skipped_, action) > 0) return;
  auto& entries = entries_[device];
  entries.push_back(std::move(entry));
  while (entries.size() > most_entries_) entries.pop_front();
}

void History::annotate(c10::DeviceIndex device,
                       const std::vector<std::pair<std::string, std::string>>& fields) {
  if (!enabled()) return;
  std::lock_guard lock(mutex_);
  auto& annotation = annotations_.emplace_back(device, c10::getApproximateTime());
  for (const auto& [name, value] : fields) annotation.recordUserMetadata(name, value);
  while (annotations_.size() > most_entries_) annotations_.pop_front();
}

void History::merge_into(cca::SnapshotInfo& snapshot) {
  std::lock_guard lock(mutex_);
  snapshot.device_traces.resize(c10::cuda::device_count());
  for (const auto& [device, _] : entries_) merge_into(snapshot.device_traces.at(device), device);
  std::ranges::transform(annotations_, std::back_inserter(snapshot.external_annotations),
                         dater(clock_));
}

void History::merge_into(std::vector<cca::TraceEntry>& trace, c10::DeviceIndex device) {
  std::lock_guard lock(mutex_);
  const auto theirs = std::ssize(trace);
  std::ranges::transform(entries_[device], std::back_inserter(trace), dater(clock_));
  std::inplace_merge(trace.begin(), trace.begin() + theirs, trace.end(),
                     [](const auto& a, const auto& b) { return a.time_.t_ < b.time_.t_; });
}

}  // namespace ipcrc
