#include "ipc/holder/gates.h"

#include <sys/prctl.h>

#include <numeric>

#include "os/background_thread.h"
#include "os/report.h"

namespace ipcrc {

Gates::~Gates() {
  std::unique_lock lock(mutex_);
  stopping_ = true;
  changed_.notify_all();
  lock.unlock();
  if (thread_.joinable()) thread_.join();
}

void Gates::hold_back(Stream stream, std::shared_ptr<const PeerRecords> peer,
                      const PeerFence& fence) {
  const uint64_t reached = peer->counter(fence.counter);
  if (reached >= fence.value) return;
  if (fence.value - reached > UINT32_MAX)
    throw bad_message("waits for a fence that was never recorded");

  Streams& streams = *stream.driver->streams();
  const StreamKey waiter{&streams, streams.id(stream.handle)};
  std::unique_lock lock(mutex_);
  if (!thread_.joinable()) {
    free_counters_.resize(MappedCounters::kCount);
    std::iota(free_counters_.begin(), free_counters_.end(), 0);
    thread_ = start_background_thread("ipcrc-gates", [this] { run(); });
  }
  const Key key{peer.get(), fence.counter};
  auto entry = gates_.find(key);
  if (entry == gates_.end()) {
    if (free_counters_.empty()) {
      throw ShareError(ShareError::Kind::kOther,
                       "this process waits for " + std::to_string(MappedCounters::kCount) +
                           " streams of its peers at once. Synchronise, and open it again.");
    }
    const uint32_t own_counter = free_counters_.back();
    const uint64_t offset = counters_[own_counter].load(std::memory_order_relaxed) - reached;
    entry =
        gates_.emplace(key, Gate{std::move(peer), own_counter, offset, reached, 0, Clock::now()})
            .first;
    free_counters_.pop_back();
    changed_.notify_all();
  }
  Gate& gate = entry->second;
  // All the tensors of a ticket have one fence, and a wait for each would fill the stream.
  if (std::max(gate.reached, gate.queued[waiter]) >= fence.value) return;
  gate.wanted = std::max(gate.wanted, fence.value);
  const uint32_t own_counter = gate.own_counter;
  const uint64_t value = fence.value + gate.offset;
  lock.unlock();

  streams.wait_word(stream.handle, counters_.address_for(streams, own_counter), value);
  // Only now, or another thread could skip its wait and launch ahead of this one.
  lock.lock();
  if (entry = gates_.find(key); entry != gates_.end()) {
    uint64_t& queued = entry->second.queued[waiter];
    queued = std::max(queued, fence.value);
  }
}

void Gates::run() {
  using std::chrono::microseconds;
  // By default the kernel may add 50 us to each sleep.
  ::prctl(PR_SET_TIMERSLACK, 1000);
  std::unique_lock lock(mutex_);
  Time next_check;
  while (!stopping_) {
    const Time now = Clock::now();
    const bool check_peers = now >= next_check;
    if (check_peers) next_check = now + EventLoop::kPollStep;
    Time latest_move = Time::min();
    for (auto entry = gates_.begin(); entry != gates_.end();) {
      if (follow(entry->first.second, entry->second, check_peers)) {
        free_counters_.push_back(entry->second.own_counter);
        entry = gates_.erase(entry);
      } else {
        latest_move = std::max(latest_move, (entry++)->second.moved_at);
      }
    }
    if (gates_.empty()) {
      changed_.wait(lock);
    } else {
      // The delay that polling adds stays a small part of the wait itself.
      const Duration pause = (now - latest_move) / 32;
      changed_.wait_for(lock, std::clamp<Duration>(pause, microseconds(10), microseconds(500)));
    }
  }
}

// Returns true once the gate is open to all that wait at it.
bool Gates::follow(uint64_t counter, Gate& gate, bool check_peer) {
  // Before the counter is read: a peer may pass its fence and end at once.
  const bool gone = check_peer && gate.peer->watch.gone();
  const uint64_t reached = std::min(gate.peer->counter(counter), gate.wanted);
  if (reached > gate.reached) {
    gate.reached = reached;
    gate.moved_at = Clock::now();
  }
  if (gate.reached < gate.wanted && (gone || is_overdue(gate))) {
    report_incomplete(gate.peer->peer, gone ? "ended" : "outlasted TORCH_IPCRC_STREAM_TIMEOUT");
    gate.reached = gate.wanted;
  }
  // Release: pairs with the stream's wait.
  counters_[gate.own_counter].store(gate.reached + gate.offset, std::memory_order_release);
  return gate.reached >= gate.wanted;
}

bool Gates::is_overdue(Gate& gate) const {
  const Time now = Clock::now();
  if (timeout_.only_if_stopped && now - gate.checked_at >= timeout_.time / 16) {
    gate.checked_at = now;
    if (!gate.peer->watch.is_seen_stopped()) gate.ran_at = now;
  }
  return now - std::max(gate.moved_at, gate.ran_at) >= timeout_.time;
}

void Gates::give_up(const Peer& peer) {
  report_incomplete(peer, "ended");
}

void Gates::report_incomplete(const Peer& peer, const std::string& fate) {
  given_up_.fetch_add(1, std::memory_order_relaxed);
  report(peer.describe() + " " + fate +
         " before its stream was seen to finish a tensor that it had sent. This process goes on, "
         "but that tensor's data may be incomplete.");
}

}  // namespace ipcrc
