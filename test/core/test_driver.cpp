#include "test_driver.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <stdexcept>
#include <thread>

#include "driver/mapped_counters.h"

namespace ipcrc {
namespace {

size_t bytes_in(const std::set<Range>& ranges) {
  size_t bytes = 0;
  for (const Range range : ranges) bytes += range.size;
  return bytes;
}

}  // namespace

void TestDriver::fail(Call call, int skip) {
  std::lock_guard lock(mutex_);
  failing_[call] = skip;
}

void TestDriver::stop_failing() {
  std::lock_guard lock(mutex_);
  failing_.clear();
}

bool TestDriver::should_fail(Call call) {
  std::lock_guard lock(mutex_);
  const auto entry = failing_.find(call);
  if (entry == failing_.end() || entry->second-- > 0) return false;
  failing_.erase(entry);
  return true;
}

void TestDriver::throw_if_failing(Call call) {
  if (should_fail(call)) throw std::runtime_error("injected failure");
}

void TestDriver::enqueue(StreamHandle stream, Command command) {
  std::lock_guard lock(mutex_);
  if (capturing_.contains(stream)) throw std::logic_error("queued on a capturing stream");
  queues_[stream].push_back(std::move(command));
}

void TestDriver::launch(StreamHandle stream, std::function<void()> kernel) {
  enqueue(stream, {[kernel] { return kernel(), true; }});
}

bool TestDriver::run(StreamHandle stream) {
  std::lock_guard lock(mutex_);
  auto& queue = queues_[stream];
  while (!queue.empty() && queue.front().run()) queue.pop_front();
  return queue.empty();
}

void TestDriver::set_capturing(StreamHandle stream, bool capturing) {
  std::lock_guard lock(mutex_);
  capturing_.erase(stream);
  last_nodes_.erase(stream);
  if (capturing) capturing_[stream] = ++last_capture_;
}

void TestDriver::join_capture(StreamHandle stream, StreamHandle capturing) {
  std::lock_guard lock(mutex_);
  capturing_[stream] = capturing_.at(capturing);
  std::ranges::copy(last_nodes_[capturing], std::back_inserter(last_nodes_[stream]));
}

void TestDriver::capture_kernel(StreamHandle stream) {
  std::lock_guard lock(mutex_);
  last_nodes_[stream] = {&nodes_.emplace_back(last_nodes_[stream])};
}

std::optional<std::vector<Streams::Node>> TestDriver::last_nodes(StreamHandle stream,
                                                                 CaptureId capture) {
  std::lock_guard lock(mutex_);
  if (capture == kNoCapture || capture_of(stream) != capture) return std::nullopt;
  return last_nodes_[stream];
}

std::vector<Streams::Node> TestDriver::nodes_before(Node node) {
  return *static_cast<std::vector<Node>*>(node);
}

void TestDriver::destroy(StreamHandle stream) {
  std::lock_guard lock(mutex_);
  destroyed_streams_.insert(stream);
}

void TestDriver::destroy_graphs(size_t kept) {
  std::lock_guard lock(mutex_);
  in_graphs_.resize(kept);
}

void TestDriver::run_created_streams() {
  std::lock_guard lock(mutex_);
  for (const StreamHandle stream : created_streams_) run(stream);
}

size_t TestDriver::most_on_a_created_stream() {
  std::lock_guard lock(mutex_);
  size_t most = 0;
  for (const StreamHandle stream : created_streams_) most = std::max(most, queued_commands(stream));
  return most;
}

size_t TestDriver::queued_commands(StreamHandle stream) {
  std::lock_guard lock(mutex_);
  return std::ranges::count(queues_[stream], false, &Command::is_event);
}

size_t TestDriver::created_bytes() {
  std::lock_guard lock(mutex_);
  size_t bytes = 0;
  for (const auto& [handle, size] : created_) bytes += size;
  return bytes;
}

size_t TestDriver::mapped_bytes() {
  std::lock_guard lock(mutex_);
  return bytes_in(mapped_);
}

size_t TestDriver::reservations() {
  std::lock_guard lock(mutex_);
  return reservations_;
}

bool TestDriver::is_attached(Range range) {
  std::lock_guard lock(mutex_);
  return std::ranges::any_of(attached_, [&](Range attached) { return attached.contains(range); });
}

size_t TestDriver::attached_bytes() {
  std::lock_guard lock(mutex_);
  return bytes_in(attached_);
}

size_t TestDriver::detaches_beside_work() {
  std::lock_guard lock(mutex_);
  return detaches_beside_work_;
}

std::vector<size_t> TestDriver::copies_and_waits() {
  std::lock_guard lock(mutex_);
  return copies_and_waits_;
}

size_t TestDriver::live_events() {
  std::lock_guard lock(mutex_);
  return live_events_;
}

size_t TestDriver::event_queries() {
  std::lock_guard lock(mutex_);
  return event_queries_;
}

bool TestDriver::can_access(Address address) {
  std::lock_guard lock(mutex_);
  return std::ranges::any_of(accessible_,
                             [&](Range range) { return range.contains({address, 1}); });
}

Capacity TestDriver::capacity() {
  return {total_ - created_bytes(), total_};
}

std::optional<Address> TestDriver::reserve(size_t size, size_t alignment) {
  std::lock_guard lock(mutex_);
  if (should_fail(Call::kReserve)) return std::nullopt;
  const std::optional<Address> start = HostDriver::reserve(size, alignment);
  reservations_ += start.has_value();
  return start;
}

std::optional<Driver::Handle> TestDriver::create(size_t size) {
  std::lock_guard lock(mutex_);
  if (should_fail(Call::kCreate) || size > capacity().free) return std::nullopt;
  const Handle handle = HostDriver::create(size).value();
  created_[handle] = size;
  return handle;
}

std::optional<Address> TestDriver::allocate(size_t size) {
  std::lock_guard lock(mutex_);
  if (should_fail(Call::kCreate) || size > capacity().free) return std::nullopt;
  // Linux would align a mapping of whole huge pages.
  const Address start = address_of(::mmap(nullptr, size + 4096, PROT_READ | PROT_WRITE,
                                          MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
  created_[start] = size;
  return start;
}

void TestDriver::free(Address start) noexcept {
  std::lock_guard lock(mutex_);
  ::munmap(pointer_at(start), created_.extract(start).mapped() + 4096);
}

ClassicHandle TestDriver::handle_of(Address start) {
  ClassicHandle handle{};
  std::memcpy(handle.data(), &start, sizeof(start));
  return handle;
}

Address TestDriver::open(const ClassicHandle& handle) {
  Address start = 0;
  std::memcpy(&start, handle.data(), sizeof(start));
  return start;
}

Descriptor TestDriver::export_handle(Handle handle) {
  std::lock_guard lock(mutex_);
  throw_if_failing(Call::kExport);
  if (!created_.contains(handle)) throw std::logic_error("exported an imported handle");
  return HostDriver::export_handle(handle);
}

Driver::Handle TestDriver::import_handle(const Descriptor& file) {
  throw_if_failing(Call::kImport);
  return HostDriver::import_handle(file);
}

void TestDriver::map(Range range, Handle handle) {
  std::lock_guard lock(mutex_);
  throw_if_failing(Call::kMap);
  for (const Range other : mapped_) {
    if (other.start < range.end() && range.start < other.end()) {
      throw std::logic_error("mapped twice");
    }
  }
  HostDriver::map(range, handle);
  mapped_.insert(range);
  ++maps;
}

void TestDriver::unreserve(Range range) noexcept {
  std::lock_guard lock(mutex_);
  HostDriver::unreserve(range);
  --reservations_;
}

void TestDriver::release(Handle handle) noexcept {
  std::lock_guard lock(mutex_);
  created_.erase(handle);
  HostDriver::release(handle);
}

void TestDriver::unmap(Range range) noexcept {
  std::lock_guard lock(mutex_);
  HostDriver::unmap(range);
  mapped_.erase(range);
  accessible_.erase(range);
}

void TestDriver::open_for_self(Range range) {
  std::lock_guard lock(mutex_);
  throw_if_failing(Call::kGrant);
  accessible_.insert(range);
}

Streams::State TestDriver::state(StreamHandle stream) {
  std::unique_lock lock(mutex_);
  if (destroyed_streams_.contains(stream)) throw std::logic_error("used a destroyed stream");
  if (capturing_.contains(stream)) return State::kCapturing;
  const State state = queues_[stream].empty() ? State::kIdle : State::kBusy;
  const std::function<void()> after = std::exchange(after_state, nullptr);
  lock.unlock();
  if (after) after();
  return state;
}

bool TestDriver::is_capturing(StreamHandle stream) {
  std::lock_guard lock(mutex_);
  if (destroyed_streams_.contains(stream)) throw std::logic_error("used a destroyed stream");
  return capturing_.contains(stream);
}

Streams::CaptureId TestDriver::capture_of(StreamHandle stream) {
  std::lock_guard lock(mutex_);
  if (!is_capturing(stream)) return kNoCapture;
  ++capture_id_queries;
  return capturing_[stream];
}

void TestDriver::keep_in_graph(StreamHandle stream, std::shared_ptr<void> token) {
  std::lock_guard lock(mutex_);
  if (capturing_.contains(stream)) in_graphs_.push_back(std::move(token));
}

StreamHandle TestDriver::create_stream() {
  std::lock_guard lock(mutex_);
  return *created_streams_.insert(stream_number(++last_created_stream_)).first;
}

void TestDriver::destroy_stream(StreamHandle stream) noexcept {
  std::lock_guard lock(mutex_);
  created_streams_.erase(stream);
}

Address TestDriver::attach(void* memory, size_t size) {
  if (before_attach) std::exchange(before_attach, nullptr)();
  std::lock_guard lock(mutex_);
  throw_if_failing(Call::kAttach);
  attached_.insert({address_of(memory), size});
  return address_of(memory);
}

void TestDriver::detach(void* memory) noexcept {
  if (before_detach) std::exchange(before_detach, nullptr)();
  std::lock_guard lock(mutex_);
  detaches_beside_work_ +=
      std::ranges::any_of(queues_, [](auto& one) { return !one.second.empty(); });
  attached_.erase(attached_.lower_bound({address_of(memory), 0}));
}

void TestDriver::write_word(StreamHandle stream, Address word, uint64_t value) {
  launch(stream, [=] { reinterpret_cast<Word*>(word)->store(value); });
}

void TestDriver::wait_word(StreamHandle stream, Address word, uint64_t value) {
  enqueue(stream, {[=] { return reinterpret_cast<Word*>(word)->load() >= value; }});
}

Streams::Event TestDriver::record_event(StreamHandle stream) {
  std::lock_guard lock(mutex_);
  bool* passed = &events_.emplace_back(false);
  enqueue(stream, {[passed] { return *passed = true; }, true});
  ++live_events_;
  return passed;
}

Streams::Event TestDriver::record_event_on_all() {
  std::lock_guard lock(mutex_);
  const StreamHandle joiner = create_stream();
  for (const auto& [stream, queue] : queues_) {
    if (stream == joiner) continue;
    const Event event = record_event(stream);
    wait_event(joiner, event);
    discard_event(event);
  }
  return record_event(joiner);
}

bool TestDriver::finish_event(Event event) {
  std::lock_guard lock(mutex_);
  const bool passed = *static_cast<bool*>(event);
  ++event_queries_;
  live_events_ -= passed;
  return passed;
}

void TestDriver::copy(StreamHandle stream, Address to, Range from) {
  if (before_copy) before_copy();
  throw_if_failing(Call::kCopy);
  if (!is_attached(from) && !is_attached({to, from.size})) {
    throw std::logic_error("a copy's host side does not lie in one attached range");
  }
  std::lock_guard lock(mutex_);
  copies_and_waits_.push_back(from.size);
  launch(stream, [=] { std::memcpy(pointer_at(to), pointer_at(from.start), from.size); });
}

// The library's own streams go no further than the event, so a copy behind it has not run.
void TestDriver::await_event(Event event) {
  std::lock_guard lock(mutex_);
  copies_and_waits_.push_back(0);
  for (const StreamHandle stream : created_streams_) {
    auto& queue = queues_[stream];
    while (!*static_cast<bool*>(event) && !queue.empty() && queue.front().run()) queue.pop_front();
  }
  if (!*static_cast<bool*>(event)) throw std::logic_error("this event would never be passed");
}

void TestDriver::wait_event(StreamHandle stream, Event event) {
  // As on a GPU, it becomes part of the next command.
  enqueue(stream, {[event] { return *static_cast<bool*>(event); }, true});
}

void TestDriver::discard_event(Event) noexcept {
  std::lock_guard lock(mutex_);
  --live_events_;
}

void TestDriver::synchronize() {
  std::unique_lock lock(mutex_);
  if (!capturing_.empty()) throw std::logic_error("synchronised during a capture");
  lock.unlock();
  synchronize_beside_captures();
}

void TestDriver::synchronize_beside_captures() {
  throw_if_failing(Call::kSynchronize);
  for (bool idle = false; !idle; std::this_thread::yield()) {
    std::lock_guard lock(mutex_);
    idle = true;
    for (const auto& [stream, queue] : queues_) idle &= run(stream);
  }
}

}  // namespace ipcrc
