// Which private pools exist, and which allocations go to them now.
#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <memory>
#include <set>
#include <vector>

#include "driver/driver.h"
#include "heap/pool_id.h"
#include "os/mutex.h"

namespace ipcrc {

class PrivatePools {
 public:
  // Says whether the calling thread's allocation on a stream belongs in the pool.
  using Filter = std::function<bool(StreamHandle)>;

  PrivatePools(Driver& driver, Captures& captures, StreamProgress* progress)
      : streams_(driver.streams()), captures_(captures), progress_(progress) {}

  Captures& captures() const { return captures_; }

  // A pool keeps its extents while it has a user: a graph's replay touches its free blocks too.
  // `traits` counts only if this makes the pool.
  void retain(PoolId id, PoolTraits traits = {});
  void release(PoolId id);
  int users(PoolId id) const;

  PoolTraits traits(PoolId id) const;
  // Does nothing if the pool has no users.
  void change_traits(PoolId id, const std::function<void(PoolTraits&)>& change);
  // The pools that an ordinary allocation may use as a last resort.
  std::vector<PoolSpec> lenders() const;

  // Retains the pool, and sends it what `filter` accepts. Of several, the latest route wins.
  // `current` is the calling thread's stream: see Captures::announce().
  void begin_route(PoolId id, Filter filter, StreamHandle current, bool current_lasts = true);
  // Returns false if the pool has none.
  bool end_route(PoolId id);
  // Ends the routes of captures that failed: PyTorch 2.11 ends neither them nor their use of the
  // pool. Returns whether there were any.
  bool end_failed_captures();

  // Relaxed: a thread whose allocations a route concerns has begun it, or has been told of it
  // through some lock.
  bool routing() const { return routing_.load(std::memory_order_relaxed); }
  // Where the calling thread's allocation on `stream` belongs.
  PoolSpec route(StreamHandle stream) {
    return routing() || is_capturing(stream) ? match(stream) : PoolSpec{};
  }
  // The pool of the graph that `stream` is being captured into, whatever else it is routed to.
  PoolId graph_of(StreamHandle stream);

 private:
  struct Entry {
    int users = 0;
    PoolTraits traits;
  };

  struct Route {
    PoolId id;
    Filter filter;
    // Whether it leads into the pool of a graph that is being captured.
    bool for_capture;
    ThreadRef thread = {};
  };
  using Routes = std::vector<Route>;

  bool is_capturing(StreamHandle stream) const {
    return streams_ && stream != kNoStream && streams_->is_capturing(stream);
  }
  Streams::CaptureId capture_of(StreamHandle stream) const {
    return streams_ && stream != kNoStream ? streams_->capture_of(stream) : Streams::kNoCapture;
  }
  PoolSpec match(StreamHandle stream);
  std::shared_ptr<const Routes> routes() const;
  // These need the lock.
  bool erase_route(PoolId id);
  void erase_route(Routes::const_iterator route);
  void release_locked(PoolId id);
  void set_routes(Routes routes);

  Streams* const streams_;
  Captures& captures_;
  StreamProgress* const progress_;

  mutable Mutex<LockRank::kPrivatePools> mutex_;
  std::map<PoolId, Entry> pools_;
  std::multiset<PoolId> failed_captures_;
  // Replaced and never changed, so that the filters run with no lock held.
  std::shared_ptr<const Routes> routes_ = std::make_shared<Routes>();
  std::atomic<bool> routing_ = false;
};

}  // namespace ipcrc
