#include "pinned/graph_blocks.h"

#include <algorithm>

namespace ipcrc {

void GraphBlocks::add(Range block, Graph graph, bool copied) {
  std::lock_guard lock(mutex_);
  Heap::set_withheld(block.start, true);
  Entry& entry = entries_.try_emplace(block.start, Entry{block.size}).first->second;
  entry.graphs.insert(graph);
  entry.copied |= copied;
  entry.ended = false;
}

void GraphBlocks::note_free(Address block) {
  std::lock_guard lock(mutex_);
  const auto found = entries_.find(block);
  Entry& entry = found->second;
  entry.freed = true;
  if (entry.ended) return make_leftover(found);
  const Graph graph = *entry.graphs.begin();
  if (!entry.copied) temporaries_.emplace(graph.pools, graph.id, entry.size, block);
}

Address GraphBlocks::reuse_temporary(size_t size, Graph graph) {
  std::lock_guard lock(mutex_);
  auto next = temporaries_.lower_bound({graph.pools, graph.id, size, 0});
  for (; next != temporaries_.end(); ++next) {
    const auto [pools, id, its_size, block] = *next;
    if (pools != graph.pools || id != graph.id || its_size / 2 > size) break;
    if (!Heap::reuse_withheld(block)) continue;
    temporaries_.erase(next);
    Entry& entry = entries_.at(block);
    entry.graphs.insert(graph);
    entry.freed = false;
    return block;
  }
  return 0;
}

void GraphBlocks::follow_graphs() {
  std::lock_guard lock(mutex_);
  std::set<PrivatePools*> caught_up;
  for (auto next = entries_.begin(); next != entries_.end();) {
    const auto current = next++;
    auto& [block, entry] = *current;
    if (entry.ended) continue;
    const Graph first = *entry.graphs.begin();
    bool may_replay = false;
    std::erase_if(entry.graphs, [&](const Graph& graph) {
      if (caught_up.insert(graph.pools).second) graph.pools->end_failed_captures();
      const bool this_one_may = graph.may_replay();
      may_replay |= this_one_may;
      return !this_one_may && !graph.is_alive();
    });
    if (may_replay) continue;
    entry.ended = true;
    temporaries_.erase({first.pools, first.id, entry.size, block});
    if (entry.freed) make_leftover(current);
  }
  std::erase_if(leftovers_, [this](const auto& leftover) {
    if (std::ranges::any_of(leftover.second.graphs, &Graph::is_alive)) return false;
    release(leftover);
    return true;
  });
}

void GraphBlocks::make_leftover(Entries::iterator entry) {
  ++leftover_totals_.count;
  leftover_totals_.bytes += entry->second.size;
  leftovers_.insert(entries_.extract(entry));
}

void GraphBlocks::release(const Entries::value_type& leftover) {
  --leftover_totals_.count;
  leftover_totals_.bytes -= leftover.second.size;
  Heap::set_withheld(leftover.first, false);
}

GraphBlocks::Leftovers GraphBlocks::leftovers() {
  std::lock_guard lock(mutex_);
  return leftover_totals_;
}

void GraphBlocks::free_leftovers_after(const std::function<void()>& wait) {
  std::unique_lock lock(mutex_);
  const Entries waited_for = std::exchange(leftovers_, {});
  lock.unlock();
  wait();
  lock.lock();
  for (const auto& leftover : waited_for) release(leftover);
}

}  // namespace ipcrc
