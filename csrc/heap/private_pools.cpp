#include "heap/private_pools.h"

#include <algorithm>

namespace ipcrc {

void PrivatePools::retain(PoolId id, PoolTraits traits) {
  std::lock_guard lock(mutex_);
  ++pools_.try_emplace(id, Entry{0, traits}).first->second.users;
}

void PrivatePools::release(PoolId id) {
  std::lock_guard lock(mutex_);
  release_locked(id);
}

void PrivatePools::release_locked(PoolId id) {
  const auto entry = pools_.find(id);
  if (entry == pools_.end() || --entry->second.users > 0) return;
  pools_.erase(entry);
  // A route that was never ended has a filter that dies with its graph.
  while (erase_route(id)) {
  }
}

int PrivatePools::users(PoolId id) const {
  std::lock_guard lock(mutex_);
  const auto entry = pools_.find(id);
  return entry == pools_.end() ? 0 : entry->second.users;
}

PoolTraits PrivatePools::traits(PoolId id) const {
  std::lock_guard lock(mutex_);
  const auto entry = pools_.find(id);
  return entry == pools_.end() ? PoolTraits{} : entry->second.traits;
}

void PrivatePools::change_traits(PoolId id, const std::function<void(PoolTraits&)>& change) {
  std::lock_guard lock(mutex_);
  if (const auto entry = pools_.find(id); entry != pools_.end()) change(entry->second.traits);
}

std::vector<PoolSpec> PrivatePools::lenders() const {
  std::lock_guard lock(mutex_);
  std::vector<PoolSpec> lenders;
  for (const auto& [id, entry] : pools_) {
    if (entry.traits.lends) lenders.push_back({id, entry.traits});
  }
  return lenders;
}

bool PrivatePools::begin_route(PoolId id, Filter filter, Stream current) {
  const bool inside_capture = capturing();
  const bool for_graphs = !traits(id).fixed && !traits(id).foreign;
  // A capture's route begins just before the capture does, and accepts nothing until then, unless
  // it resumes after a conditional node. Every other kind is for the thread or stream that begins
  // it.
  const bool is_capture =
      !filter(current.handle) || (for_graphs && !inside_capture && is_capturing(current));
  std::lock_guard beginning(beginning_mutex_);
  std::lock_guard lock(mutex_);
  Routes routes = *routes_;
  routes.insert(routes.begin(),
                {id, std::move(filter), is_capture ? std::optional(current) : std::nullopt,
                 std::this_thread::get_id()});
  set_routes(std::move(routes));
  Entry& entry = pools_[id];
  ++entry.users;
  // Only cudagraph trees run eager code in a graph's pool, which they do to warm up.
  entry.traits.recycled |= for_graphs && !is_capture && !inside_capture;
  return is_capture;
}

bool PrivatePools::end_route(PoolId id) {
  std::lock_guard lock(mutex_);
  if (erase_route(id)) return true;
  // Later versions of PyTorch do clean up after a failed capture, and will release the pool too.
  if (!failed_captures_.extract(id)) return false;
  ++pools_[id].users;
  return true;
}

bool PrivatePools::end_failed_captures() {
  if (!routing()) return false;
  bool any = false;
  const std::shared_ptr<const Routes> all = routes();
  for (const Route& route : *all) {
    // Another thread's route may be just about to start capturing, or to end.
    if (!route.capture || route.thread != std::this_thread::get_id()) continue;
    if (is_capturing(*route.capture)) continue;
    std::lock_guard lock(mutex_);
    if (!erase_route(route.id)) continue;
    failed_captures_.insert(route.id);
    release_locked(route.id);
    any = true;
  }
  return any;
}

bool PrivatePools::capturing() const {
  const std::shared_ptr<const Routes> all = routes();
  return std::ranges::any_of(*all, [](const Route& route) { return route.capture.has_value(); });
}

bool PrivatePools::capturing(PoolId id) const {
  const std::shared_ptr<const Routes> all = routes();
  return std::ranges::any_of(*all, [id](const Route& one) { return one.capture && one.id == id; });
}

PoolId PrivatePools::graph_of(StreamHandle stream) const {
  if (!routing() || stream == kNoStream) return kDefaultPool;
  const std::shared_ptr<const Routes> all = routes();
  for (const Route& route : *all) {
    if (route.capture && route.filter(stream)) return route.id;
  }
  return kDefaultPool;
}

std::unique_lock<std::mutex> PrivatePools::try_to_keep_from_capturing() {
  std::unique_lock beginning(beginning_mutex_, std::try_to_lock);
  if (beginning && capturing()) beginning.unlock();
  return beginning;
}

std::unique_lock<std::mutex> PrivatePools::keep_from_capturing() {
  std::unique_lock beginning(beginning_mutex_);
  if (capturing()) beginning.unlock();
  return beginning;
}

PoolSpec PrivatePools::match(StreamHandle stream) const {
  if (stream == kNoStream) return {};
  const std::shared_ptr<const Routes> all = routes();
  for (const Route& route : *all) {
    if (route.filter(stream)) return {route.id, traits(route.id)};
  }
  return {};
}

std::shared_ptr<const PrivatePools::Routes> PrivatePools::routes() const {
  std::lock_guard lock(mutex_);
  return routes_;
}

bool PrivatePools::erase_route(PoolId id) {
  Routes routes = *routes_;
  // Several threads may use one pool at once, and each ends its own route.
  auto route = std::ranges::find_if(routes, [id](const Route& one) {
    return one.id == id && one.thread == std::this_thread::get_id();
  });
  if (route == routes.end()) route = std::ranges::find(routes, id, &Route::id);
  if (route == routes.end()) return false;
  routes.erase(route);
  set_routes(std::move(routes));
  return true;
}

void PrivatePools::set_routes(Routes routes) {
  routes_ = std::make_shared<Routes>(std::move(routes));
  routing_.store(!routes_->empty(), std::memory_order_relaxed);
}

}  // namespace ipcrc
