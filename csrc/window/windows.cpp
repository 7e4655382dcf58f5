#include "window/windows.h"

#include "driver/report.h"
#include "share/background_thread.h"

namespace ipcrc {
namespace {

constexpr Duration kWatchStep = std::chrono::milliseconds(10);

}  // namespace

int64_t Windows::add(const Window::Spec& spec) {
  release_done();
  auto window = std::make_shared<Window>(node_, board_, spec);
  std::lock_guard lock(mutex_);
  if (!thread_.joinable()) thread_ = start_background_thread("ipcrc-windows", [this] { run(); });
  windows_[++last_number_] = {std::move(window)};
  changed_.notify_all();
  return last_number_;
}

void Windows::publish(int64_t number) {
  find(number)->finish_connecting();
  std::lock_guard lock(mutex_);
  windows_.at(number).published = true;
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
  std::unique_lock lock(mutex_);
  stopping_ = true;
  changed_.notify_all();
  lock.unlock();
  if (thread_.joinable()) thread_.join();
}

void Windows::run() {
  bool reported = false;
  std::unique_lock lock(mutex_);
  while (true) {
    changed_.wait(lock, [this] { return stopping_ || !windows_.empty(); });
    if (changed_.wait_for(lock, kWatchStep, [this] { return stopping_; })) return;
    try {
      for (const auto& [number, entry] : windows_) {
        if (entry.published) entry.window->watch_ranks(node_.settings().stream_timeout);
      }
      lock.unlock();
      node_.marks().advance();
      release_done();
    } catch (const std::exception& error) {
      if (!std::exchange(reported, true)) report(error.what());
    }
    if (!lock) lock.lock();
  }
}

}  // namespace ipcrc
