#include "heap/private_pools.h"

#include <algorithm>

namespace ipcrc {

void PrivatePools::retain(PoolId id) {
  std::lock_guard lock(mutex_);
  ++users_[id];
}

void PrivatePools::release(PoolId id) {
  std::lock_guard lock(mutex_);
  const auto entry = users_.find(id);
  if (entry == users_.end() || --entry->second > 0) return;
  users_.erase(entry);
  // A capture that failed may never have ended its route, and its filter dies with its graph.
  Routes routes = *routes_;
  std::erase_if(routes, [id](const auto& route) { return route.first == id; });
  set_routes(std::move(routes));
}

int PrivatePools::users(PoolId id) const {
  std::lock_guard lock(mutex_);
  const auto entry = users_.find(id);
  return entry == users_.end() ? 0 : entry->second;
}

void PrivatePools::begin_route(PoolId id, Filter filter) {
  std::lock_guard beginning(beginning_mutex_);
  std::lock_guard lock(mutex_);
  Routes routes = *routes_;
  routes.emplace(routes.begin(), id, std::move(filter));
  set_routes(std::move(routes));
  ++users_[id];
}

bool PrivatePools::end_route(PoolId id) {
  std::lock_guard lock(mutex_);
  Routes routes = *routes_;
  const auto route = std::find_if(routes.begin(), routes.end(),
                                  [id](const auto& route) { return route.first == id; });
  if (route == routes.end()) return false;
  routes.erase(route);
  set_routes(std::move(routes));
  return true;
}

std::unique_lock<std::mutex> PrivatePools::keep_from_routing() {
  std::unique_lock beginning(beginning_mutex_);
  if (routing()) beginning.unlock();
  return beginning;
}

PoolId PrivatePools::match(StreamHandle stream) const {
  std::unique_lock lock(mutex_);
  const std::shared_ptr<const Routes> routes = routes_;
  lock.unlock();
  for (const auto& [id, filter] : *routes) {
    if (filter(stream)) return id;
  }
  return kDefaultPool;
}

void PrivatePools::set_routes(Routes routes) {
  routes_ = std::make_shared<Routes>(std::move(routes));
  routing_.store(!routes_->empty(), std::memory_order_relaxed);
}

}  // namespace ipcrc
