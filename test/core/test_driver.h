// A device for tests: host memory, with streams that run only when told to, and calls that fail on
// demand. It counts what is outstanding, so that a test can see a leak.
#pragma once

#include <deque>
#include <functional>
#include <map>
#include <set>

#include "driver/host_driver.h"

namespace ipcrc {

inline StreamHandle stream_number(uintptr_t number) {
  return reinterpret_cast<StreamHandle>(number);
}

inline const StreamHandle kMain = stream_number(0);
inline const StreamHandle kSide = stream_number(16);
inline const StreamHandle kThird = stream_number(32);

inline uint64_t& word_at(Address address) {
  return *reinterpret_cast<uint64_t*>(address);
}

class TestDriver final : public HostDriver, private Streams, private ClassicCalls {
 public:
  enum class Call {
    kReserve,
    kCreate,
    kMap,
    kGrant,
    kImport,
    kExport,
    kAttach,
    kSynchronize,
    kCopy
  };

  // Drivers with the same `name` stand for one GPU, as different processes see it.
  explicit TestDriver(size_t total = 64 * kGiB, int index = 0, uint8_t name = 1)
      : HostDriver(index, Uuid{name}), total_(total) {}

  // The call after the next `skip` of this kind fails.
  void fail(Call call, int skip = 0);
  void stop_failing();

  // Queues work, which makes the stream busy.
  void launch(StreamHandle stream, std::function<void()> kernel = [] {});
  // Runs the stream until it is empty, and returns true, or until a wait holds it back.
  bool run(StreamHandle stream);
  // Each capture has a new id.
  void set_capturing(StreamHandle stream, bool capturing);
  // As a wait for an event of `capturing` does.
  void join_capture(StreamHandle stream, StreamHandle capturing);
  // Adds a node behind the capturing stream's last ones.
  void capture_kernel(StreamHandle stream);
  // Any question about the stream throws from now on. What it has queued still runs.
  void destroy(StreamHandle stream);
  // Destroys the graphs of all captures so far, but for the first `kept` that anything was tied to.
  void destroy_graphs(size_t kept = 0);
  // Runs the streams that the library has made for itself.
  void run_created_streams();
  // The most commands that any of those has.
  size_t most_on_a_created_stream();
  // Called once, when the next question about a stream's state has been answered.
  std::function<void()> after_state;
  // Each is called once, when host memory is next attached or detached.
  std::function<void()> before_attach, before_detach;
  // Called each time that a copy is about to be queued.
  std::function<void()> before_copy;
  // Commands that would count against a real stream's limit. Events don't.
  size_t queued_commands(StreamHandle stream);

  size_t created_bytes();
  size_t mapped_bytes();
  size_t reservations();
  // Whether `range` lies in one attached range, as a copy needs.
  bool is_attached(Range range);
  size_t attached_bytes();
  // On a GPU each of these would hold up every launch until that work is done.
  size_t detaches_beside_work();
  // The size of each copy so far, and 0 for each wait of the host for an event.
  std::vector<size_t> copies_and_waits();
  size_t live_events();
  size_t event_queries();
  bool can_access(Address address);
  bool has_peer_access = true;
  // How often a capture's id has been asked for.
  std::atomic<size_t> capture_id_queries = 0;
  // How often an extent has been mapped.
  std::atomic<size_t> maps = 0;
  // That of every thread.
  StreamHandle current_stream = kMain;
  bool current_stream_lasts = true;
  bool has_other_context = false;

  Streams* streams() override { return this; }
  ClassicCalls* classic() override { return this; }
  Capacity capacity() override;
  std::optional<Address> reserve(size_t size, size_t alignment) override;
  std::optional<Handle> create(size_t size) override;
  Descriptor export_handle(Handle handle) override;
  Handle import_handle(const Descriptor& file) override;
  void map(Range range, Handle handle) override;
  void unreserve(Range range) noexcept override;
  void release(Handle handle) noexcept override;
  void unmap(Range range) noexcept override;

 private:
  struct Command {
    // Returns false to hold the stream back.
    std::function<bool()> run;
    bool is_event = false;
  };

  bool should_fail(Call call);
  void throw_if_failing(Call call);
  void enqueue(StreamHandle stream, Command command);

  void open_for_self(Range range) override;
  bool can_reach(const Driver&) override { return has_peer_access; }
  Current current() override { return {current_stream, current_stream_lasts}; }
  bool in_other_context() override { return has_other_context; }
  void prepare_to_synchronize() override {}
  State state(StreamHandle stream) override;
  bool is_capturing(StreamHandle stream) override;
  CaptureId capture_of(StreamHandle stream) override;
  std::optional<std::vector<Node>> last_nodes(StreamHandle stream, CaptureId capture) override;
  std::vector<Node> nodes_before(Node node) override;
  void keep_in_graph(StreamHandle stream, std::shared_ptr<void> token) override;
  StreamHandle create_stream() override;
  void destroy_stream(StreamHandle stream) noexcept override;
  uint64_t id(StreamHandle stream) override { return reinterpret_cast<uintptr_t>(stream); }
  Address attach(void* memory, size_t size) override;
  void detach(void* memory) noexcept override;
  void write_word(StreamHandle stream, Address word, uint64_t value) override;
  void wait_word(StreamHandle stream, Address word, uint64_t value) override;
  void copy(StreamHandle stream, Address to, Range from) override;
  void await_event(Event event) override;
  Event record_event(StreamHandle stream) override;
  Event record_event_on_all() override;
  bool finish_event(Event event) override;
  void wait_event(StreamHandle stream, Event event) override;
  void discard_event(Event event) noexcept override;
  void synchronize() override;
  void synchronize_beside_captures() override;

  // Classic memory is aligned to no more than a small page. A handle is its address.
  std::optional<Address> allocate(size_t size) override;
  void free(Address start) noexcept override;
  ClassicHandle handle_of(Address start) override;
  Address open(const ClassicHandle& handle) override;
  void close(Address) noexcept override {}
  void finish_closes(Time) override {}
  void let_in(int) override {}

  const size_t total_;
  std::recursive_mutex mutex_;
  std::map<Call, int> failing_;
  std::map<StreamHandle, std::deque<Command>> queues_;
  std::map<StreamHandle, CaptureId> capturing_;
  CaptureId last_capture_ = 0;
  // A node is the address of its list of those before it.
  std::deque<std::vector<Node>> nodes_;
  std::map<StreamHandle, std::vector<Node>> last_nodes_;
  std::vector<std::shared_ptr<void>> in_graphs_;
  std::set<StreamHandle> created_streams_, destroyed_streams_;
  uintptr_t last_created_stream_ = uintptr_t{1} << 40;
  std::deque<bool> events_;
  std::map<Handle, size_t> created_;
  std::set<Range> mapped_, accessible_, attached_;
  std::vector<size_t> copies_and_waits_;
  size_t reservations_ = 0, detaches_beside_work_ = 0, live_events_ = 0, event_queries_ = 0;
};

}  // namespace ipcrc
