// The pinned blocks that graphs have allocated or copied. Each is kept from reuse for as long as a
// replay could touch it. Thread-safe.
#pragma once

#include <set>

#include "heap/heap.h"

namespace ipcrc {

class GraphBlocks {
 public:
  // One capture, and the pool of its graph.
  struct Graph {
    // Whether the graph, or any other of its pool, may still be replayed.
    bool may_replay() const { return id == kForeignGraphs ? is_alive() : pools->users(id) > 0; }
    // Whether a last replay may still be running.
    bool is_alive() const { return pools->captures().is_alive(capture); }
    auto operator<=>(const Graph&) const = default;

    PrivatePools* pools;
    PoolId id;
    Streams::CaptureId capture;
  };

  // Freed blocks whose graphs have gone. A last replay may still be running, on any stream.
  struct Leftovers {
    size_t count = 0;
    size_t bytes = 0;
  };

  // `block` is live. It is `copied` if the graph has recorded a use of it. If not, it is only a
  // temporary of the graph's pool, which later captures into that pool may have.
  void add(Range block, Graph graph, bool copied);
  // Call this after the heap has freed it.
  void note_free(Address block);
  // A freed temporary of the graph's pool, made live again, or 0.
  Address reuse_temporary(size_t size, Graph graph);

  // Catches up with the pools that have gone, and frees the leftovers that no replay can touch.
  void follow_graphs();
  Leftovers leftovers();
  // Frees the present leftovers, once `wait` has returned. It waits for every device.
  void free_leftovers_after(const std::function<void()>& wait);

 private:
  struct Entry {
    size_t size;
    std::set<Graph> graphs = {};
    bool copied = false;
    bool freed = false;
    // Whether none of the graphs can be replayed again.
    bool ended = false;
  };
  using Entries = std::map<Address, Entry>;

  // These need the lock.
  void make_leftover(Entries::iterator entry);
  void release(const Entries::value_type& leftover);

  Mutex<LockRank::kGraphBlocks> mutex_;
  // An entry outlasts its graphs, until the block is freed.
  Entries entries_;
  // Those of them that are freed and were never copied, by pool and size.
  std::set<std::tuple<PrivatePools*, PoolId, size_t, Address>> temporaries_;
  Entries leftovers_;
  Leftovers leftover_totals_;
};

}  // namespace ipcrc
