#include "ipc/node.h"

#include "ipc/owner/limbo_report.h"
#include "ipc/server.h"
#include "os/interrupt.h"

namespace ipcrc {
namespace {

// How long an allocation that is about to fail waits for a killed holder to finish exiting.
constexpr Duration kDeathWait = std::chrono::seconds(2);
// How long an exit waits for a peer that does not read.
constexpr Duration kNoticeWait = std::chrono::seconds(2);

bool in_one_block(Range bytes) {
  return Heap::has_block(bytes) && !Heap::is_recycled(bytes.start);
}

}  // namespace

struct Node::Sharing : Endpoint {
  Sharing(const Settings& settings, StreamFences& fences)
      : Endpoint(settings.folder),
        owner(self),
        holder(*this, fences, {settings.stream_patience(), !settings.stream_timeout}),
        server(*this, settings.allowed_uids, fences, owner, holder) {
    lock_contexts(self.name);
    service.start([this, &fences] {
      fences.advance();
      const Time due = std::min(holder.tick(), owner.tick());
      return fences.needs_advancing() ? std::min(due, Clock::now() + EventLoop::kPollStep) : due;
    });
  }
  ~Sharing() { stop(); }

  void stop() {
    rendezvous.leave(self.name);
    service.stop();
  }

  Hold& hold(const Message& message, Driver& home, Stream stream, Time deadline) try {
    // Nothing is mapped for our own block, so nothing else would check the message's addresses.
    if (message.block.id.owner == self) owner.vouch_for(message.block);
    return holder.hold(message, home, stream, deadline);
  } catch (const ShareError& error) {
    if (message.delivery.has_expired()) throw after_expiry(error, message);
    throw;
  }

  // Before a peer can depend on this process's kernels. CUDA may have started after sharing did.
  void lock_contexts_for(const Driver& driver) {
    if (driver.index() == Driver::kHostIndex || contexts_locked.load()) return;
    if (!lock_contexts(self.name)) throw_errno("list its descriptors");
    contexts_locked.store(true);
  }

  std::atomic<bool> contexts_locked = false;
  // Relaxed: it orders nothing.
  std::atomic<CreditId> last_credit = Peer::random().name;
  Owner owner;
  Holder holder;
  Server server;
};

HoldRef::~HoldRef() {
  try {
    if (hold_) node_.sharing().holder.drop(*hold_, node_.platform_.current_stream(driver_));
  } catch (...) {
    // The device is broken or going away. The block comes back when this process ends.
  }
}

void* HoldRef::note() const {
  return hold_->note.get();
}

void HoldRef::set_note(void* note, void (*release)(void*)) const {
  hold_->note = Note(note, release);
}

void HoldRef::note_cached() const {
  node_.sharing().holder.note_cached_for(*hold_, driver_);
}

void HoldRef::undo(std::unique_ptr<HoldRef> lease) {
  lease->node_.sharing().holder.undo(*std::exchange(lease->hold_, nullptr));
}

ImportList HoldRef::map_apart(const Message& message, Duration timeout) const {
  return node_.sharing().holder.map_apart(*hold_, message, Clock::now() + timeout);
}

Node::Node(Platform& platform, Settings settings)
    : platform_(platform), settings_(std::move(settings)) {}

Node::~Node() = default;

Heap& Node::heap(Driver& driver) {
  if (Heap* heap = find_heap(driver.index())) return *heap;
  std::lock_guard lock(mutex_);
  if (Heap* heap = find_heap(driver.index())) return *heap;
  const bool host = driver.index() == Driver::kHostIndex;
  Heap& heap = *heaps_.emplace_back(
      std::make_unique<Heap>(driver, host ? ExtentPolicy::for_host() : settings_.policy, fences_,
                             journal_, static_cast<Hooks&>(*this)));
  heap_by_index_[driver.index() - Driver::kHostIndex].store(&heap, std::memory_order_release);
  return heap;
}

std::vector<Heap*> Node::all_heaps() const {
  std::vector<Heap*> all;
  for (const auto& entry : heap_by_index_) {
    if (Heap* heap = entry.load(std::memory_order_acquire)) all.push_back(heap);
  }
  return all;
}

Node::Sharing& Node::sharing() {
  if (Sharing* sharing = sharing_if_started()) return *sharing;
  std::lock_guard lock(mutex_);
  if (!sharing_) sharing_ = std::make_unique<Sharing>(settings_, fences_);
  started_.store(sharing_.get(), std::memory_order_release);
  return *sharing_;
}

bool Node::can_send(Range bytes) {
  Sharing* sharing = sharing_if_started();
  return in_one_block(bytes) || (sharing && sharing->holder.has(bytes));
}

std::vector<Message> Node::send(std::span<const Outgoing> outgoing, uint32_t reads,
                                std::optional<Duration> ttl) {
  Sharing& sharing = this->sharing();
  const Terms terms{reads, ttl.value_or(settings_.message_ttl)};
  std::vector<Message> messages;
  messages.reserve(outgoing.size());
  // One mark serves a run of storages on one device.
  Stream stream;
  std::optional<StreamFence> mark;
  try {
    for (const auto& [bytes, driver] : outgoing) {
      if (driver != stream.driver) {
        stream = platform_.current_stream(*driver);
        mark = fences_.record_for_peer(stream);
        if (!mark) {
          throw ShareError(ShareError::Kind::kOther,
                           "a tensor can't be sent while its stream is capturing a graph, because "
                           "the captured work has not run. Send it after a replay.");
        }
      }
      std::vector<PeerFence> fences = order_send(bytes.start, stream, *mark);
      messages.emplace_back(send_one({bytes, driver}, terms)).delivery.fences = std::move(fences);
    }
  } catch (...) {
    for (const Message& message : messages) revoke(message.delivery, Duration::zero());
    throw;
  }
  if (fences_.needs_advancing()) sharing.service.wake_by(Clock::now() + EventLoop::kPollStep);
  if (terms.ttl != Terms::kForever) sharing.service.wake_by(Clock::now() + terms.ttl);
  return messages;
}

// Returns the fences that the receiver must wait for.
std::vector<PeerFence> Node::order_send(Address address, Stream stream, StreamFence mark) {
  Sharing& sharing = this->sharing();
  // A receiver waits for what this stream has queued. So should the block, if nobody opens it.
  if (stream.lasts) Heap::record_stream(address, stream);

  std::vector<PeerFence> fences;
  if (!fences_.passed(mark)) fences.push_back({sharing.self, mark.counter, mark.value});
  // So the receiver still waits for those before us in the chain, should we be killed.
  for (const PeerFence& earlier : sharing.holder.note_send(address, stream)) {
    if (fences.size() < Delivery::kMostFences) fences.push_back(earlier);
  }
  return fences;
}

Message Node::send_one(Outgoing outgoing, Terms terms) {
  Sharing& sharing = this->sharing();
  const auto [bytes, driver] = outgoing;
  sharing.lock_contexts_for(*driver);
  // Before the credit's time begins, so a message says that it has expired by the time it has.
  const uint64_t expires = Delivery::expiry_after(terms.ttl);
  if (expires != 0) terms.sent = Clock::now();
  const CreditId credit = sharing.last_credit.fetch_add(1, std::memory_order_relaxed) + 1;
  const std::optional<BlockRef> own = sharing.owner.issue(bytes, credit, terms);
  Message message = own ? Message{*own, bytes, {}} : sharing.holder.forward(bytes, credit, terms);
  message.delivery = {message.block.id, sharing.self, credit, driver->index(), {}, expires};
  return message;
}

Message Node::send_unordered(Outgoing outgoing, uint32_t reads) {
  return send_one(outgoing, {reads});
}

Driver& Node::home_of(const BlockRef& block) {
  if (Driver* driver = platform_.find_driver(block.device)) return *driver;
  throw ShareError(ShareError::Kind::kOther,
                   "this message is for memory on " + format_uuid(block.device) +
                       ", which this process can't see. Add that GPU to CUDA_VISIBLE_DEVICES, and "
                       "use a CUDA build of torch.");
}

std::vector<std::unique_ptr<HoldRef>> Node::open(std::span<const Message> messages,
                                                 Duration timeout,
                                                 std::optional<int> device_index) {
  auto leases = open_unspent(messages, timeout, device_index);
  // Last, so that a failure leaves every message as it was.
  spend(messages, timeout);
  return leases;
}

void Node::spend(std::span<const Message> messages, Duration timeout) {
  sharing().holder.spend(messages, Clock::now() + timeout);
}

std::vector<std::unique_ptr<HoldRef>> Node::open_unspent(std::span<const Message> messages,
                                                         Duration timeout,
                                                         std::optional<int> device_index) {
  Sharing& sharing = this->sharing();
  Holder& holder = sharing.holder;
  const Time deadline = Clock::now() + timeout;
  std::vector<std::unique_ptr<HoldRef>> leases;
  leases.reserve(messages.size());
  Driver* home = nullptr;
  Stream stream;
  for (const Message& message : messages) {
    if (home == nullptr || home->uuid() != message.block.device) home = &home_of(message.block);
    const bool redirected = device_index && *device_index != message.delivery.device_index;
    Driver& target = redirected ? platform_.driver_at(*device_index) : *home;
    if (redirected) enable_peer_access(*home, target);
    if (stream.driver != &target) stream = platform_.current_stream(target);
    sharing.lock_contexts_for(*home);
    Hold& hold = sharing.hold(message, *home, stream, deadline);
    const Address start = hold.range().start + (message.storage.start - message.block.range.start);
    leases.push_back(
        std::make_unique<HoldRef>(*this, hold, target, Range{start, message.storage.size}));
    holder.order(hold, message.delivery, stream, deadline);
  }
  return leases;
}

void Node::open_again(const Delivery& delivery, Duration timeout) {
  Holder& holder = sharing().holder;
  const Time deadline = Clock::now() + timeout;
  const auto [hold, drivers] = holder.hold_again(delivery.block);
  const auto undo = [&holder](Hold* held) { holder.undo(*held); };
  const std::unique_ptr<Hold, decltype(undo)> held(hold, undo);
  for (Driver* driver : drivers) {
    const Stream stream = platform_.current_stream(*driver);
    holder.record_stream(hold->range().start, stream);
    holder.order(*hold, delivery, stream, deadline);
  }
  holder.spend(delivery, 1, deadline);
}

void Node::record_stream(Address address, Stream stream) {
  Heap::record_stream(address, stream);
  if (Sharing* sharing = sharing_if_started()) sharing->holder.record_stream(address, stream);
}

void Node::revoke(const Delivery& delivery, Duration timeout) {
  Sharing& sharing = this->sharing();
  if (delivery.block.owner == sharing.self) {
    return sharing.owner.spend({delivery.credit, Spend::kAll});
  }
  sharing.holder.spend(delivery, Spend::kAll, Clock::now() + timeout);
}

size_t Node::revoke_older_than(Duration age) {
  Sharing* sharing = sharing_if_started();
  return sharing ? sharing->holder.revoke_older_than(age) + sharing->owner.revoke_older_than(age)
                 : 0;
}

bool Node::is_released(const Delivery& delivery, Duration timeout) {
  Sharing& sharing = this->sharing();
  const References standing =
      delivery.block.owner == sharing.self
          ? sharing.owner.standing({delivery.block, delivery.sender, delivery.credit})
          : sharing.holder.inquire(delivery, Clock::now() + timeout);
  return standing.unreleased == 0;
}

size_t Node::unopened() {
  Sharing* sharing = sharing_if_started();
  return sharing ? sharing->owner.unopened() + sharing->holder.unopened() : 0;
}

bool Node::fences_passed() {
  return sharing_if_started() == nullptr || fences_.all_passed();
}

const Endpoint& Node::endpoint() {
  return sharing();
}

std::shared_ptr<const PeerRecords> Node::records_of(const Peer& peer, Duration timeout) {
  return sharing().holder.records_of(peer, Clock::now() + timeout);
}

uint64_t Node::references(Address address, Duration timeout) {
  Sharing* sharing = sharing_if_started();
  if (sharing == nullptr) return 1;
  if (const std::optional<BlockView> block = Heap::view(address)) {
    return block->slot == kNoSlot ? 1 : sharing->owner.references(block->slot);
  }
  return sharing->holder.references(address, Clock::now() + timeout).value_or(1);
}

std::vector<SharedBlock> Node::shared_blocks() {
  Sharing* sharing = sharing_if_started();
  return sharing ? sharing->owner.shared_blocks() : std::vector<SharedBlock>();
}

Node::Usage Node::usage(const Driver& driver) {
  Sharing* sharing = sharing_if_started();
  if (sharing == nullptr) return {};
  return {sharing->owner.limbo_bytes(driver), sharing->holder.imported_bytes(driver),
          sharing->holder.waits_given_up()};
}

void Node::catch_up() {
  if (Sharing* sharing = sharing_if_started()) sharing->owner.catch_up();
}

void Node::collect() {
  capture_ended();
  if (Sharing* sharing = sharing_if_started()) {
    sharing->holder.tick();
    sharing->owner.collect();
  }
  for (Heap* heap : all_heaps()) heap->finish_waiting();
}

// Also what this process has dropped as a holder, and its streams have yet to pass.
void Node::collect_thoroughly() {
  collect();
  Sharing* sharing = sharing_if_started();
  if (sharing == nullptr || !sharing->holder.awaits_streams()) return;
  for (Heap* heap : all_heaps()) heap->wait_for_device();
  collect();
}

void Node::empty_cache(PoolId only) {
  only == kDefaultPool ? collect_thoroughly() : collect();
  for (Heap* heap : all_heaps()) heap->release_free_extents(only);
  if (Sharing* sharing = sharing_if_started()) sharing->holder.release_idle_imports();
}

void Node::capture_ended() {
  for (Heap* heap : all_heaps()) heap->resume_after_capture();
  if (Sharing* sharing = sharing_if_started()) sharing->holder.resume_after_capture();
}

void Node::enable_peer_access(Driver& home, Driver& peer) {
  home.add_peer(peer);
}

void Node::deliver_notices() {
  Sharing* sharing = sharing_if_started();
  const Time deadline = Clock::now() + kNoticeWait;
  while (sharing && sharing->holder.has_notices() && Clock::now() < deadline &&
         sleep_unless_interrupted(EventLoop::kPollStep)) {
  }
}

void Node::stop_serving() {
  deliver_notices();
  if (Sharing* sharing = sharing_if_started()) sharing->stop();
}

void Node::leave_folder() {
  if (Sharing* sharing = sharing_if_started()) sharing->rendezvous.leave(sharing->self.name);
}

void Node::reclaim(Heap& heap, Urgency urgency) {
  platform_.free_caches(heap, urgency == Urgency::kBeforeFailing);
  if (urgency == Urgency::kBeforeGrowing) {
    Sharing* sharing = sharing_if_started();
    if (sharing && !heap.driver().captures().under_way()) sharing->holder.resume_after_capture();
    return catch_up();
  }
  collect_thoroughly();
  Sharing* sharing = sharing_if_started();
  if (sharing == nullptr) return;
  const Time deadline = Clock::now() + kDeathWait;
  while (sharing->owner.awaits_a_death() && Clock::now() < deadline &&
         sleep_unless_interrupted(EventLoop::kPollStep)) {
  }
  sharing->holder.release_idle_imports();
}

std::string Node::describe_limbo(const Driver& driver) {
  return describe_limbo_of(shared_blocks(), driver);
}

void Node::entered_limbo(Slot slot) {
  sharing().owner.entered_limbo(slot);
}

void Node::extents_released(std::span<const ExtentId> extents) {
  if (Sharing* sharing = sharing_if_started()) sharing->server.withdraw(extents);
}

}  // namespace ipcrc
