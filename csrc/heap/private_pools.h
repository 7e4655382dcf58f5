// Which private pools exist, and which allocations go to them now.
#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "driver/driver.h"
#include "heap/pool_id.h"

namespace ipcrc {

class PrivatePools {
 public:
  // Says whether the calling thread's allocation on a stream belongs in the pool.
  using Filter = std::function<bool(StreamHandle)>;

  // A pool keeps its extents while it has a user: a graph's replay touches its free blocks too.
  void retain(PoolId id);
  void release(PoolId id);
  int users(PoolId id) const;

  // Retains the pool, and sends it what `filter` accepts. Of several, the latest route wins.
  void begin_route(PoolId id, Filter filter);
  // Returns false if the pool has none.
  bool end_route(PoolId id);

  // Whether a capture may be under way. Relaxed: a thread whose allocations a route concerns has
  // begun it, or has been told of it through some lock.
  bool routing() const { return routing_.load(std::memory_order_relaxed); }
  PoolId route(StreamHandle stream) const { return routing() ? match(stream) : kDefaultPool; }

  // While the result is locked no route can begin, and so no capture. It is unlocked if one has.
  std::unique_lock<std::mutex> keep_from_routing();

 private:
  using Routes = std::vector<std::pair<PoolId, Filter>>;

  PoolId match(StreamHandle stream) const;
  void set_routes(Routes routes);

  std::mutex beginning_mutex_;
  mutable std::mutex mutex_;
  std::map<PoolId, int> users_;
  // Replaced and never changed, so that the filters run with no lock held.
  std::shared_ptr<const Routes> routes_ = std::make_shared<Routes>();
  std::atomic<bool> routing_ = false;
};

}  // namespace ipcrc
