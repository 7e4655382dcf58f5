// PyTorch's memory history and trace trackers, fed from the heaps' journal. Thread-safe.
#pragma once

#include <deque>

#include "heap/journal.h"
#include "os/mutex.h"
#include "torch/compat/cuda_stock.h"

namespace ipcrc {

class History final : public Tracer {
 public:
  // PyTorch records the devices' memory and pinned memory apart, each with its own settings.
  static History& get();
  static History& of_pinned_memory();

  // The calling thread's notes, which go on its entries.
  static std::vector<std::string>& compile_contexts();
  static std::string& user_metadata();

  void configure(bool enabled, cca::CreateContextFn recorder, size_t most_entries,
                 cca::RecordContext when, bool clear, const std::vector<std::string>& skipped);
  // Relaxed: it orders nothing.
  bool enabled() const { return enabled_.load(std::memory_order_relaxed); }
  void add_tracker(cca::AllocatorTraceTracker tracker);
  // It hears only of fixed segments, so it keeps no extent from moving.
  void add_segment_tracker(cca::AllocatorTraceTracker tracker);

  Stack capture_stack(Occasion occasion) override;
  std::shared_ptr<void> capture_moment() override;
  void trace(const TraceEvent& event) override;
  // For an entry that the heap knows nothing of.
  void add(cca::TraceEntry::Action action, c10::DeviceIndex device, Range range, void* stream,
           PoolId pool, const Stack& stack, const std::string& metadata = user_metadata());
  void annotate(c10::DeviceIndex device,
                const std::vector<std::pair<std::string, std::string>>& fields);

  // Adds ours to the traces that `snapshot` has, in the order of time.
  void merge_into(cca::SnapshotInfo& snapshot);
  void merge_into(std::vector<cca::TraceEntry>& trace, c10::DeviceIndex device);

  // What PyTorch gives as the device of pinned memory.
  static constexpr c10::DeviceIndex kHost = -1;

 private:
  explicit History(bool pinned) : pinned_(pinned) {}

  // When an event happened, and the notes that its thread had then.
  struct Moment {
    c10::approx_time_t time = c10::getApproximateTime();
    std::string compile_context = compile_contexts().empty() ? "N/A" : compile_contexts().back();
    std::string metadata = user_metadata();
  };

  void add(cca::TraceEntry::Action action, c10::DeviceIndex device, Range range, void* stream,
           PoolId pool, const Stack& stack, const Moment& moment);
  void attach_if_needed();
  Journal& journal() const;

  const bool pinned_;
  std::atomic<bool> enabled_ = false;
  // Sequentially consistent: the recorder is stored before the level that makes it be called.
  std::atomic<cca::RecordContext> when_ = cca::RecordContext::NEVER;
  std::atomic<cca::CreateContextFn> recorder_ = nullptr;

  // Recursive, since a tracker may take a snapshot.
  RecursiveMutex<LockRank::kHistory> mutex_;
  size_t most_entries_ = 1;
  std::vector<cca::TraceEntry::Action> skipped_;
  std::vector<cca::AllocatorTraceTracker> trackers_;
  std::vector<cca::AllocatorTraceTracker> segment_trackers_;
  std::map<c10::DeviceIndex, std::deque<cca::TraceEntry>> entries_;
  std::deque<c10::CachingDeviceAllocator::AnnotationEntry> annotations_;
  c10::ApproximateClockToUnixTimeConverter clock_;
};

inline std::shared_ptr<c10::GatheredContext> context_of(const Stack& stack) {
  return std::static_pointer_cast<c10::GatheredContext>(stack);
}

}  // namespace ipcrc
