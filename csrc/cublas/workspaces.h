// The scratch memory of cuBLAS: who has each workspace, and when it may pass to somebody else.
// Thread-safe. docs/cublas.md has the rules as a user sees them.
//
// PyTorch keeps a table with an entry for each thread's handle and stream. We hear when a look-up
// begins or misses and when an entry is erased, and never of the launch. So only a workspace's own
// thread knows that it is not about to use it, and nothing is taken from a thread by another.
//
// Outside graphs a workspace is a block of kNoStream. Once given up it is a spare, which serves its
// last stream at once and any other when that one has passed.
#pragma once

#include <pthread.h>

#include <list>

#include "heap/heap.h"
#include "os/mutex.h"

namespace ipcrc {

class Workspaces {
 public:
  // Neither is ever 0, and no entry's number is used twice.
  using Entry = uint64_t;
  using Thread = uint64_t;

  // What Python's threading.get_ident() gives.
  static Thread calling_thread() { return ::pthread_self(); }

  // PyTorch's side. It is called with no lock of ours held.
  class Client {
   public:
    virtual ~Client() = default;

    virtual Address allocate(Heap& heap, size_t bytes, StreamHandle stream, Placement placement,
                             const Region& region) = 0;
    virtual void free(Address address) noexcept = 0;
    // Removes the entries that `stays` refuses, with no look-up between.
    virtual void filter_entries(const std::function<bool(Entry)>& stays) = 0;
  };

  struct Miss {
    Heap& heap;
    Thread thread;
    StreamHandle stream;
    size_t bytes;
    // False for a stream that the program may destroy, which we must then never touch.
    bool stream_lasts = true;
    // A graph's workspace sleeps with the graph. Any other serves every region, and never sleeps.
    const Region* region = &kDefaultRegion;
  };

  struct View {
    Entry entry;
    Range range;
    Stream stream;
    // 0 if no thread has it.
    Thread thread;
    // kDefaultPool outside graphs.
    PoolId graph;
  };

  // A thread that returns to one of the last `kRecent` streams that it left keeps that workspace
  // when it goes on to others, while all that is kept so is within `kMostKept`.
  static constexpr size_t kRecent = 16;
  static constexpr size_t kMostKept = 512 * kMiB;
  // A miss costs a small product about 2 us. For a thread that has had this many, both limits are
  // doubled, since PyTorch's pool has 32 streams.
  static constexpr size_t kManyMisses = 1024;
  // Beyond the limit on bytes, a thread's oldest kept workspace is given up, once it is this many
  // misses old.
  static constexpr Entry kTenure = 64;
  // With this many spares whose streams lag, a thread waits for one of them, and the heap does not
  // grow. Those streams may be waiting for the thread's next launch, so it waits only for a while,
  // and twice as many are allowed after that.
  static constexpr size_t kMostBusySpares = 16;
  static constexpr Duration kPatience = std::chrono::seconds(1);

  explicit Workspaces(Client& client) : client_(client) {}

  // The workspace for a new entry. Throws as Client::allocate() does.
  View take(const Miss& miss);
  // `by` has erased an entry, and may hold the table's lock.
  void erased(Entry entry, Thread by) noexcept;

  // `thread` is about to look up its workspace for `stream`, which is being captured into `graph`
  // or not at all. Removes an entry that is not for that, so that the look-up misses. Returns
  // whether the thread may still have an entry of some graph's.
  bool before_look_up(Heap& heap, Thread thread, StreamHandle stream, PoolId graph);
  // Catches up with the captures that have ended and the graphs that have gone.
  void follow_graphs(Heap& heap);
  // Makes a pool's workspaces free blocks of it, for cudagraph trees, who must know of all that is
  // live there. A replay leaves nothing in a workspace, just as in any other temporary.
  void free_into_pool(Heap& heap, PoolId graph);

  // `thread` is allocating on `stream`, perhaps between a look-up and a launch there. Only if it is
  // `urgent` does this wait for the device.
  void make_room(Heap& heap, Thread thread, StreamHandle stream, bool urgent);
  // Frees the spares, and the workspaces of `thread`. Waits for the device if there are any.
  void empty_cache(Heap& heap, Thread thread);
  // Call this before the thread's handle can pass to another. It makes no driver call.
  void thread_ended(Thread thread);

  // Gives up all that no graph needs. Another thread's counts as free from now on, but waits for
  // that thread's next miss, its end, or confirm().
  void clear(Thread by);
  std::vector<View> awaiting_threads();
  // That workspace's thread has been seen outside cuBLAS since it was listed as waiting.
  void confirm(Entry entry);

  // All but the spares.
  std::vector<View> list();

 private:
  struct Workspace : View {
    bool in_graph() const { return graph != kDefaultPool; }
    bool is_spare() const { return !in_table && !in_graph(); }

    Heap* heap;
    bool stream_lasts;
    bool in_table = true;
    bool kept = false;
    // For a spare: an event behind its last use, until the stream has passed that.
    Streams::Event last_use = nullptr;
    bool passed = false;
  };
  using List = std::list<Workspace>;
  using Choice = std::function<bool(const Workspace&)>;

  struct Habits {
    // For kRecent and kMostKept.
    size_t factor() const { return misses < kManyMisses ? 1 : 2; }

    std::deque<Stream> left;
    size_t misses = 0;
    // Whether it is growing the heap for a workspace, having given up what it should.
    bool taking = false;
  };

  // Sets `crowded` if it finds none, and too many are busy.
  std::optional<View> reuse(const Miss& miss, PoolId graph, bool& crowded);
  View allocate(const Miss& miss, PoolId graph);
  void change_entries(const std::function<void(Workspace&)>& change);
  void give_up_own(Thread thread, const Choice& chosen);
  void follow_graphs(Heap& heap, const Choice& in_use);
  void free_spares_after_waiting(Heap& heap);
  List extract(const Choice& chosen);
  void free_all(const List& list);

  // These need the lock.
  Workspace* find(Entry entry);
  View assign(Workspace& workspace, const Miss& miss);
  bool earns_keeping(const Workspace& workspace);
  static void give_up(Workspace& workspace, Thread by);
  std::vector<Workspace*> spares_by_age(const Heap& heap);
  static void check_spare(Workspace& spare);
  static void discard_last_use(Workspace& workspace);

  Client& client_;
  Mutex<LockRank::kWorkspaces> mutex_;
  List all_;
  std::map<Thread, Habits> habits_;
  Entry last_entry_ = 0;
  size_t most_busy_spares_ = kMostBusySpares;
};

}  // namespace ipcrc
