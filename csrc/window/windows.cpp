#include "window/windows.h"

#include "os/report.h"

namespace ipcrc {
namespace {

constexpr Duration kWatchStep = std::chrono::milliseconds(10);

}  // namespace

Windows::Windows(Node& node)
    : node_(node),
      channel_table_(node.endpoint().channel_table),
      watcher_("ipcrc-windows", [this] { return watch(); }) {}

int64_t Windows::add(const Window::Spec& spec) {
  release_done();
  auto window = std::make_shared<Window>(node_, channel_table_, spec);
  std::lock_guard lock(mutex_);
  watcher_.run_by(Clock::now() + kWatchStep);
  windows_[++last_number_] = {std::move(window)};
  return last_number_;
}

void Windows::activate(int64_t number) {
  find(number)->finish_connecting();
  std::lock_guard lock(mutex_);
  windows_.at(number).active = true;
}

std::shared_ptr<Window> Windows::find(int64_t number) {
  std::lock_guard lock(mutex_);
  const auto entry = windows_.find(number);
  if (entry != windows_.end() && !entry->second.closed) return entry->second.window;
  throw ShareError(ShareError::Kind::kOther,
                   "this window has no tensor: it was deregistered, or never registered. Call "
                   "tensor_register() on every rank first.");
}

void Windows::close(int64_t number) {
  std::shared_ptr<Window> window = find(number);
  {
    std::lock_guard lock(mutex_);
    if (std::exchange(windows_.at(number).closed, true)) return;
  }
  window->finish_connecting();
  std::exchange(window, nullptr)->unpin();
  release_done();
}

bool Windows::in_graphs(int64_t number) {
  std::lock_guard lock(mutex_);
  const auto entry = windows_.find(number);
  return entry != windows_.end() && entry->second.window->in_graphs();
}

void Windows::release_done() {
  // Destroyed with no lock held.
  std::vector<std::shared_ptr<Window>> done;
  std::lock_guard lock(mutex_);
  std::erase_if(windows_, [&](const auto& entry) {
    return entry.second.window->is_done() && done.emplace_back(entry.second.window);
  });
}

void Windows::stop() {
  watcher_.stop(TimerThread::kPatienceAtExit);
}

Time Windows::watch() {
  try {
    std::unique_lock lock(mutex_);
    for (const auto& [number, entry] : windows_) {
      if (entry.active) entry.window->watch_ranks(node_.settings().effective_stream_timeout());
    }
    lock.unlock();
    node_.fences().advance();
    release_done();
  } catch (const std::exception& error) {
    // The ranks must still be watched.
    if (!std::exchange(fault_reported_, true)) report(error.what());
  }
  std::lock_guard lock(mutex_);
  return windows_.empty() ? kNever : Clock::now() + kWatchStep;
}

}  // namespace ipcrc
