// Which private pools exist, and which allocations go to them now.
#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <thread>
#include <vector>

#include "driver/driver.h"
#include "heap/pool_id.h"

namespace ipcrc {

class PrivatePools {
 public:
  // Says whether the calling thread's allocation on a stream belongs in the pool.
  using Filter = std::function<bool(StreamHandle)>;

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
  // `current` is the calling thread's stream. Returns whether the route is a capture's.
  bool begin_route(PoolId id, Filter filter, Stream current);
  // Returns false if the pool has none.
  bool end_route(PoolId id);
  // Ends this thread's routes for captures that failed: PyTorch 2.11 ends neither them nor their
  // use of the pool. Returns whether there were any.
  bool end_failed_captures();

  // Relaxed: a thread whose allocations a route concerns has begun it, or has been told of it
  // through some lock.
  bool routing() const { return routing_.load(std::memory_order_relaxed); }
  PoolSpec route(StreamHandle stream) const { return routing() ? match(stream) : PoolSpec{}; }
  bool capturing() const;
  bool capturing(PoolId id) const;
  // The pool of the graph that `stream` is being captured into, whatever else it is routed to.
  PoolId graph_of(StreamHandle stream) const;

  // While the result is locked no capture can begin. It is unlocked if one is under way.
  std::unique_lock<std::mutex> keep_from_capturing();
  // The same, and unlocked too if that would take a wait.
  std::unique_lock<std::mutex> try_to_keep_from_capturing();

 private:
  struct Entry {
    int users = 0;
    PoolTraits traits;
  };

  struct Route {
    PoolId id;
    Filter filter;
    // Set if the route is a capture's.
    std::optional<Stream> capture;
    std::thread::id thread;
  };
  using Routes = std::vector<Route>;

  PoolSpec match(StreamHandle stream) const;
  std::shared_ptr<const Routes> routes() const;
  // These need the lock.
  bool erase_route(PoolId id);
  void release_locked(PoolId id);
  void set_routes(Routes routes);

  std::mutex beginning_mutex_;
  mutable std::mutex mutex_;
  std::map<PoolId, Entry> pools_;
  std::multiset<PoolId> failed_captures_;
  // Replaced and never changed, so that the filters run with no lock held.
  std::shared_ptr<const Routes> routes_ = std::make_shared<Routes>();
  std::atomic<bool> routing_ = false;
};

}  // namespace ipcrc
