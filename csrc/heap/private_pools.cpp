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
  // A route that was never ended must go now: its filter refers to the graph, which is being
  // destroyed.
  while (erase_route(id)) {
  }
}

int PrivatePools::users(PoolId id) const {
  if (id == kForeignGraphs) return captures_.foreign_graphs();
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

void PrivatePools::begin_route(PoolId id, Filter filter, StreamHandle current, bool current_lasts) {
  captures_.catch_up();
  // A capture's route begins just before the capture does, and accepts nothing until then. Every
  // other kind is for the thread or stream that begins it. So is the route of a conditional node,
  // whose capture is under way already.
  const bool in_capture = capture_of(current) != Streams::kNoCapture;
  const bool starts_capture = !in_capture && !filter(current);
  const bool is_first = starts_capture && !captures_.under_way(id);
  if (starts_capture) captures_.announce(id, current, current_lasts);
  const bool for_capture = starts_capture || (in_capture && captures_.under_way(id));
  const bool eager = !in_capture && !captures_.under_way();

  std::lock_guard lock(mutex_);
  Routes routes = *routes_;
  routes.insert(routes.begin(), {id, std::move(filter), for_capture});
  set_routes(std::move(routes));
  Entry& entry = pools_[id];
  ++entry.users;
  entry.traits.captured |= starts_capture || in_capture;
  if (is_first && progress_) entry.traits.before_capture = progress_->end_epoch();
  // Only cudagraph trees run eager code in a graph's pool, which they do to warm up.
  entry.traits.recycled |= eager && !entry.traits.fixed && !entry.traits.stock;
}

bool PrivatePools::end_route(PoolId id) {
  captures_.catch_up();
  std::lock_guard lock(mutex_);
  if (erase_route(id)) return true;
  // Later versions of PyTorch do clean up after a failed capture, and will release the pool too.
  if (!failed_captures_.extract(id)) return false;
  ++pools_[id].users;
  return true;
}

bool PrivatePools::end_failed_captures() {
  captures_.catch_up();
  if (!routing() || streams_ == nullptr) return false;
  // A capture on a stream that does not last may have been given up for failed too early.
  if (streams_->is_capturing(streams_->current().handle)) return false;
  const auto failed = [this](const Route& route) {
    // A thread that is running may have ended its capture, and be about to end the route.
    return route.for_capture && route.thread.is_caller_or_ended() && !captures_.under_way(route.id);
  };
  std::lock_guard lock(mutex_);
  for (bool any = false;; any = true) {
    const auto route = std::ranges::find_if(*routes_, failed);
    if (route == routes_->end()) return any;
    const PoolId id = route->id;
    erase_route(route);
    failed_captures_.insert(id);
    release_locked(id);
  }
}

PoolId PrivatePools::graph_of(StreamHandle stream) {
  const Streams::CaptureId capture = capture_of(stream);
  if (capture == Streams::kNoCapture || capture == Streams::kBrokenCapture) return kDefaultPool;
  if (const std::optional<PoolId> pool = captures_.pool_of(capture)) return *pool;
  // The body of a conditional node is a capture of its own.
  const std::shared_ptr<const Routes> all = routes();
  for (const Route& route : *all) {
    if (route.for_capture && captures_.under_way(route.id) && route.filter(stream)) return route.id;
  }
  captures_.follow_graph(stream, capture, /*foreign=*/true);
  return kForeignGraphs;
}

[[gnu::noinline]] PoolSpec PrivatePools::match(StreamHandle stream) {
  if (stream == kNoStream) return {};
  const PoolId graph = graph_of(stream);
  const std::shared_ptr<const Routes> all = routes();
  for (const Route& route : *all) {
    if (route.filter(stream)) return {route.id, traits(route.id)};
  }
  // A program that leaves its graph's pool in mid-capture asks for ordinary memory.
  return {graph == kForeignGraphs ? graph : kDefaultPool, {}};
}

std::shared_ptr<const PrivatePools::Routes> PrivatePools::routes() const {
  std::lock_guard lock(mutex_);
  return routes_;
}

bool PrivatePools::erase_route(PoolId id) {
  // Several threads may use one pool at once, and each ends its own route.
  auto route = std::ranges::find_if(
      *routes_, [id](const Route& one) { return one.id == id && one.thread.is_caller(); });
  if (route == routes_->end()) route = std::ranges::find(*routes_, id, &Route::id);
  if (route == routes_->end()) return false;
  erase_route(route);
  return true;
}

void PrivatePools::erase_route(Routes::const_iterator route) {
  Routes routes = *routes_;
  routes.erase(routes.begin() + (route - routes_->begin()));
  set_routes(std::move(routes));
}

void PrivatePools::set_routes(Routes routes) {
  routes_ = std::make_shared<Routes>(std::move(routes));
  routing_.store(!routes_->empty(), std::memory_order_relaxed);
}

}  // namespace ipcrc
