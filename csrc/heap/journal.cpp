#include "heap/journal.h"

#include "os/report.h"

namespace ipcrc {

void Journal::record(TraceEvent event) {
  Tracer* attached = tracer();
  if (attached == nullptr && event.is_of_segment()) {
    attached = segment_tracer_.load(std::memory_order_acquire);
  }
  if (attached == nullptr) return;
  std::lock_guard lock(mutex_);
  event.moment = attached->capture_moment();
  events_.emplace_back(attached, std::move(event));
  untraced_.fetch_add(1, std::memory_order_relaxed);
}

[[gnu::noinline]] void Journal::hand_over() noexcept {
  std::lock_guard in_order(handing_over_);
  while (true) {
    std::unique_lock lock(mutex_);
    if (events_.empty()) return;
    const auto [tracer, event] = std::move(events_.front());
    events_.pop_front();
    lock.unlock();
    try {
      tracer->trace(event);
    } catch (const std::exception& error) {
      // What it reports has happened, perhaps in a deleter, and can't be undone.
      report(std::string("a trace tracker failed: ") + error.what());
    }
    untraced_.fetch_sub(1, std::memory_order_release);
  }
}

}  // namespace ipcrc
