#include "cublas/workspaces.h"

#include <algorithm>
#include <thread>

namespace ipcrc {

Workspaces::View Workspaces::take(const Miss& miss) {
  const PoolId graph = miss.heap.private_pools().graph_of(miss.stream);
  if (graph == kDefaultPool) {
    give_up_own(miss.thread, [&](const Workspace& one) {
      return one.heap == &miss.heap && one.stream.handle != miss.stream && !one.kept;
    });
  }
  for (std::optional<Time> deadline;; std::this_thread::sleep_for(std::chrono::microseconds(50))) {
    bool crowded = false;
    if (const std::optional<View> reused = reuse(miss, graph, crowded)) return *reused;
    if (!crowded) break;
    if (!deadline) deadline = Clock::now() + kPatience;
    if (Clock::now() < *deadline) continue;
    std::lock_guard lock(mutex_);
    most_busy_spares_ = 2 * std::max(spares_by_age(miss.heap).size(), kMostBusySpares);
    break;
  }
  return allocate(miss, graph);
}

std::optional<Workspaces::View> Workspaces::reuse(const Miss& miss, PoolId graph, bool& crowded) {
  const auto suits = [&](const Workspace& one) {
    if (one.heap != &miss.heap || one.graph != graph || one.range.size != miss.bytes ||
        one.in_table) {
      return false;
    }
    if (!one.in_graph()) return true;
    const std::optional<BlockView> block = Heap::view(one.range.start);
    return block && block->region == miss.region && block->sleep == Sleep::kAwake;
  };
  std::lock_guard lock(mutex_);
  // Graphs that share a pool never run at once, so each takes up what the last one used.
  for (const Thread thread : {miss.thread, Thread{0}}) {
    for (Workspace& one : all_) {
      if (suits(one) && one.thread == thread && one.stream.handle == miss.stream) {
        return assign(one, miss);
      }
    }
  }
  if (graph != kDefaultPool) return std::nullopt;
  std::vector<Workspace*> busy = spares_by_age(miss.heap);
  std::erase_if(busy, [&](const Workspace* one) { return !suits(*one); });
  const Captures::Pause pause = miss.heap.captures().try_pause();
  size_t lagging = 0;
  // The oldest spare's stream has usually finished with it, so this usually makes one driver call.
  for (Workspace* one : busy) {
    if (pause) check_spare(*one);
    if (one->passed) return assign(*one, miss);
    lagging += one->last_use != nullptr;
  }
  crowded = pause && lagging >= most_busy_spares_;
  return std::nullopt;
}

Workspaces::View Workspaces::allocate(const Miss& miss, PoolId graph) {
  const auto set_taking = [&](bool taking) {
    std::lock_guard lock(mutex_);
    habits_[miss.thread].taking = taking;
  };
  Workspace made{{0, {0, miss.bytes}, {}, 0, graph}, &miss.heap, miss.stream_lasts};
  set_taking(true);
  try {
    made.range.start = made.in_graph() ? client_.allocate(miss.heap, miss.bytes, miss.stream,
                                                          Placement::kInGraph, *miss.region)
                                       : client_.allocate(miss.heap, miss.bytes, kNoStream,
                                                          Placement::kAnywhere, kDefaultRegion);
  } catch (...) {
    set_taking(false);
    throw;
  }
  set_taking(false);
  std::lock_guard lock(mutex_);
  return assign(all_.emplace_back(made), miss);
}

Workspaces::View Workspaces::assign(Workspace& workspace, const Miss& miss) {
  if (workspace.is_spare()) Heap::reuse_spare(workspace.range.start);
  discard_last_use(workspace);
  workspace.passed = false;
  workspace.entry = ++last_entry_;
  workspace.in_table = true;
  workspace.thread = miss.thread;
  workspace.stream = {&miss.heap.driver(), miss.stream};
  workspace.stream_lasts = miss.stream_lasts;
  habits_[miss.thread].misses += !workspace.in_graph();
  workspace.kept = workspace.kept || earns_keeping(workspace);
  return workspace;
}

bool Workspaces::earns_keeping(const Workspace& workspace) {
  const Habits& habits = habits_[workspace.thread];
  if (workspace.in_graph() || std::ranges::count(habits.left, workspace.stream) == 0) return false;
  const size_t most = habits.factor() * kMostKept;
  size_t kept = workspace.range.size;
  Workspace* oldest = nullptr;
  for (Workspace& one : all_) {
    if (!one.kept || one.heap != workspace.heap) continue;
    kept += one.range.size;
    if (one.thread == workspace.thread && (!oldest || one.entry < oldest->entry)) oldest = &one;
  }
  if (kept <= most) return true;
  // PyTorch doesn't tell us when a look-up finds its entry. So only a workspace's age shows that
  // its thread has left the stream for good.
  if (oldest == nullptr || workspace.entry - oldest->entry < kTenure) return false;
  oldest->kept = false;
  return kept - oldest->range.size <= most;
}

void Workspaces::erased(Entry entry, Thread by) noexcept {
  std::lock_guard lock(mutex_);
  Workspace* workspace = find(entry);
  if (workspace != nullptr && workspace->in_table) give_up(*workspace, by);
}

// A graph's workspace stays with the graph.
void Workspaces::give_up(Workspace& workspace, Thread by) {
  const bool was_in_table = std::exchange(workspace.in_table, false);
  if (workspace.in_graph()) return;
  if (was_in_table) Heap::make_spare(workspace.range.start);
  workspace.kept = false;
  if (workspace.thread == by) workspace.thread = 0;
}

// The table's entries are removed after the lock is released. That is safe because only this thread
// looks them up.
void Workspaces::give_up_own(Thread thread, const Choice& chosen) {
  std::unique_lock lock(mutex_);
  std::vector<Entry> gone;
  for (Workspace& one : all_) {
    if (one.thread != thread || one.in_graph() || !chosen(one)) continue;
    give_up(one, thread);
    gone.push_back(one.entry);
    Habits& habits = habits_[thread];
    std::erase(habits.left, one.stream);
    habits.left.push_back(one.stream);
    if (habits.left.size() > habits.factor() * kRecent) habits.left.pop_front();
  }
  lock.unlock();
  if (gone.empty()) return;
  client_.filter_entries([&](Entry entry) { return std::ranges::count(gone, entry) == 0; });
}

void Workspaces::change_entries(const std::function<void(Workspace&)>& change) {
  client_.filter_entries([&](Entry entry) {
    std::lock_guard lock(mutex_);
    Workspace* workspace = find(entry);
    if (workspace == nullptr || !workspace->in_table) return false;
    change(*workspace);
    return workspace->in_table;
  });
}

Workspaces::Workspace* Workspaces::find(Entry entry) {
  const auto found = std::ranges::find(all_, entry, &Workspace::entry);
  return found == all_.end() ? nullptr : &*found;
}

// The spares that no thread may be about to use, oldest first.
std::vector<Workspaces::Workspace*> Workspaces::spares_by_age(const Heap& heap) {
  std::vector<Workspace*> spares;
  for (Workspace& one : all_) {
    if (one.heap == &heap && one.is_spare() && one.thread == 0) spares.push_back(&one);
  }
  std::ranges::sort(spares, {}, &Workspace::entry);
  return spares;
}

// The caller keeps captures from beginning, since this may queue on the spare's last stream. It is
// an event and not a fence, because a fence could block behind a stream that is full.
void Workspaces::check_spare(Workspace& spare) {
  if (spare.passed || !spare.stream_lasts) return;
  Streams& streams = *spare.stream.driver->streams();
  if (spare.last_use != nullptr) {
    spare.passed = streams.finish_event(spare.last_use);
    if (spare.passed) spare.last_use = nullptr;
    return;
  }
  const Streams::State state = streams.state(spare.stream.handle);
  if (state == Streams::State::kBusy) spare.last_use = streams.record_event(spare.stream.handle);
  spare.passed = state == Streams::State::kIdle;
}

void Workspaces::discard_last_use(Workspace& workspace) {
  if (const Streams::Event last_use = std::exchange(workspace.last_use, nullptr)) {
    workspace.stream.driver->streams()->discard_event(last_use);
  }
}

bool Workspaces::before_look_up(Heap& heap, Thread thread, StreamHandle stream, PoolId graph) {
  bool removed = false, in_graphs = graph != kDefaultPool;
  std::unique_lock lock(mutex_);
  for (Workspace& one : all_) {
    if (one.thread != thread || !one.in_table) continue;
    if (one.heap == &heap && one.stream.handle == stream && one.graph != graph) {
      give_up(one, thread);
      removed = true;
    }
    in_graphs |= one.in_table && one.in_graph();
  }
  lock.unlock();
  if (removed) change_entries([](Workspace&) {});
  return in_graphs;
}

void Workspaces::follow_graphs(Heap& heap) {
  follow_graphs(heap, [](const Workspace&) { return false; });
}

void Workspaces::follow_graphs(Heap& heap, const Choice& in_use) {
  const PrivatePools& pools = heap.private_pools();
  const auto captured = [&](const Workspace& one) {
    if (one.heap != &heap || !one.in_graph() || in_use(one)) return false;
    // A foreign capture is known to be over only once its graph has gone.
    return one.graph == kForeignGraphs ? pools.users(one.graph) == 0
                                       : !heap.captures().under_way(one.graph);
  };
  change_entries([&](Workspace& one) { one.in_table = !captured(one); });
  {
    std::lock_guard lock(mutex_);
    for (Workspace& one : all_) {
      if (captured(one) && !one.in_table) one.thread = 0;
    }
  }
  free_all(extract([&](const Workspace& one) {
    return captured(one) && one.thread == 0 && pools.users(one.graph) == 0;
  }));
}

void Workspaces::free_into_pool(Heap& heap, PoolId graph) {
  free_all(extract([&](const Workspace& one) {
    return one.heap == &heap && one.in_graph() && one.graph == graph && one.thread == 0;
  }));
}

void Workspaces::make_room(Heap& heap, Thread thread, StreamHandle stream, bool urgent) {
  Captures& captures = heap.captures();
  if (captures.under_way()) return;
  if (!urgent) {
    std::lock_guard lock(mutex_);
    const auto habits = habits_.find(thread);
    if (habits != habits_.end() && habits->second.taking) return;
  }
  const auto on_stream = [&](const Workspace& one) { return one.stream.handle == stream; };
  give_up_own(thread, [&](const Workspace& one) { return one.heap == &heap && !on_stream(one); });
  if (urgent) {
    follow_graphs(heap,
                  [&](const Workspace& one) { return one.thread == thread && on_stream(one); });
    return free_spares_after_waiting(heap);
  }
  {
    std::lock_guard lock(mutex_);
    if (const Captures::Pause pause = captures.try_pause()) {
      for (Workspace* spare : spares_by_age(heap)) check_spare(*spare);
    }
  }
  const List passed =
      extract([&](const Workspace& one) { return one.heap == &heap && one.passed; });
  free_all(passed);
  while (!passed.empty() && heap.release_extent_of_no_stream() != 0) {
  }
}

void Workspaces::empty_cache(Heap& heap, Thread thread) {
  heap.private_pools().end_failed_captures();
  follow_graphs(heap);
  give_up_own(thread, [&](const Workspace& one) { return one.heap == &heap; });
  free_spares_after_waiting(heap);
  std::lock_guard lock(mutex_);
  most_busy_spares_ = kMostBusySpares;
}

void Workspaces::free_spares_after_waiting(Heap& heap) {
  List spares = extract(
      [&](const Workspace& one) { return one.heap == &heap && one.is_spare() && one.thread == 0; });
  if (spares.empty()) return;
  if (heap.wait_for_device()) {
    std::ranges::for_each(spares, discard_last_use);
    return free_all(spares);
  }
  std::lock_guard lock(mutex_);
  all_.splice(all_.end(), spares);
}

Workspaces::List Workspaces::extract(const Choice& chosen) {
  List extracted;
  std::lock_guard lock(mutex_);
  for (auto next = all_.begin(); next != all_.end();) {
    const auto one = next++;
    if (chosen(*one)) extracted.splice(extracted.end(), all_, one);
  }
  return extracted;
}

void Workspaces::free_all(const List& list) {
  for (const Workspace& one : list) client_.free(one.range.start);
}

void Workspaces::thread_ended(Thread thread) {
  {
    std::lock_guard lock(mutex_);
    for (Workspace& one : all_) {
      if (one.thread != thread) continue;
      give_up(one, thread);
      one.thread = 0;
    }
    habits_.erase(thread);
  }
  change_entries([](Workspace&) {});
}

void Workspaces::clear(Thread by) {
  change_entries([by](Workspace& one) {
    if (!one.in_graph()) give_up(one, by);
  });
  give_up_own(by, [](const Workspace&) { return true; });
}

std::vector<Workspaces::View> Workspaces::awaiting_threads() {
  std::lock_guard lock(mutex_);
  std::vector<View> views;
  for (const Workspace& one : all_) {
    if (one.is_spare() && one.thread != 0) views.push_back(one);
  }
  return views;
}

void Workspaces::confirm(Entry entry) {
  std::lock_guard lock(mutex_);
  Workspace* workspace = find(entry);
  if (workspace != nullptr && workspace->is_spare()) workspace->thread = 0;
}

std::vector<Workspaces::View> Workspaces::list() {
  std::lock_guard lock(mutex_);
  std::vector<View> views;
  for (const Workspace& one : all_) {
    if (!one.is_spare()) views.push_back(one);
  }
  return views;
}

}  // namespace ipcrc
