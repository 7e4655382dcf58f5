#include "ipc/node.h"

#include "heap/heap.h"
#include "os/interrupt.h"
#include "os/timer_thread.h"

namespace ipcrc {
namespace {

// How long an exit waits for a peer that does not read.
constexpr Duration kNoticeWait = std::chrono::seconds(2);

// The device in whose context a classic block lies, or null for mapped memory.
Driver* classic_context_of(const Hold& hold, Driver& home) {
  if (const Import* import = hold.first_import()) return import->opener();
  const std::optional<BlockView> own = Heap::view(hold.range().start);
  return own && own->classic ? &home : nullptr;
}

}  // namespace

Driver& home_of(Devices& devices, const BlockRef& block) {
  if (Driver* driver = devices.find_driver(block.device)) return *driver;
  throw ShareError(ShareError::Kind::kOther,
                   "this message is for memory on " + format_uuid(block.device) +
                       ", which this process can't see. Add that GPU to CUDA_VISIBLE_DEVICES, and "
                       "use a CUDA build of torch.");
}

Node::Node(Devices& devices, StreamFences& fences, const SharingSettings& settings, Hooks hooks)
    : devices_(devices),
      fences_(fences),
      settings_(settings),
      endpoint_(settings.folder),
      residences_(endpoint_,
                  {[this] { holder_.release_idle_of_sleepers(); }, std::move(hooks.save)}),
      owner_(self_, residences_),
      holder_(endpoint_, residences_, fences,
              {settings.effective_stream_timeout(), !settings.stream_timeout}),
      publications_(endpoint_),
      server_(endpoint_, settings.allowed_uids, fences, residences_, owner_, holder_, publications_,
              std::move(hooks.add_usage)) {
  lock_contexts(self_.name);
  endpoint_.loop.start([this] { return tick(); });
}

Time Node::tick() {
  fences_.advance();
  const Time due = std::min(holder_.tick(), owner_.tick());
  return fences_.needs_advancing() ? std::min(due, Clock::now() + EventLoop::kPollStep) : due;
}

// Runs before a peer can depend on this process's kernels. CUDA may have started after sharing did.
void Node::lock_contexts_for(const Driver& driver) {
  if (driver.index() == Driver::kHostIndex || contexts_locked_.load()) return;
  if (!lock_contexts(self_.name)) throw_errno("list its descriptors");
  contexts_locked_.store(true);
}

std::vector<Message> Node::send(std::span<const Outgoing> outgoing, uint32_t reads,
                                std::optional<Duration> ttl) {
  const Terms terms{reads, ttl.value_or(settings_.message_ttl.value_or(Terms::kForever))};
  std::vector<Message> messages;
  messages.reserve(outgoing.size());
  // One fence serves a run of storages on one device.
  Stream stream;
  std::optional<StreamFence> fence;
  try {
    for (const auto& [bytes, driver] : outgoing) {
      if (driver != stream.driver) {
        stream = current_stream(*driver);
        fence = fences_.record_for_peer(stream);
        if (!fence) {
          throw ShareError(ShareError::Kind::kOther,
                           "a tensor can't be sent while its stream is capturing a graph, because "
                           "the captured work has not run. Send it after a replay.");
        }
      }
      std::vector<PeerFence> fences = fences_of_send(bytes.start, stream, *fence);
      messages.emplace_back(send_one({bytes, driver}, terms)).delivery.fences = std::move(fences);
    }
  } catch (...) {
    for (const Message& message : messages) revoke(message.delivery, Duration::zero());
    throw;
  }
  EventLoop& loop = endpoint_.loop;
  if (fences_.needs_advancing()) loop.wake_by(Clock::now() + EventLoop::kPollStep);
  if (terms.ttl != Terms::kForever) loop.wake_by(Clock::now() + terms.ttl);
  return messages;
}

// Returns the fences that the receiver must wait for.
std::vector<PeerFence> Node::fences_of_send(Address address, Stream stream, StreamFence own) {
  // If nobody opens the message, the block's reuse must still wait for what this stream has queued.
  if (stream.lasts) Heap::record_stream(address, stream);

  std::vector<PeerFence> fences;
  if (!fences_.passed(own)) fences.push_back({self_, own.counter, own.value});
  // With these the receiver still waits for earlier senders, even if this process is killed.
  for (const PeerFence& earlier : holder_.note_send(address, stream)) {
    if (fences.size() < Delivery::kMostFences) fences.push_back(earlier);
  }
  return fences;
}

Message Node::send_one(Outgoing outgoing, Terms terms) {
  const auto [bytes, driver] = outgoing;
  lock_contexts_for(*driver);
  // Taken before the credit's clock starts, so the message never expires later than its credit.
  const uint64_t expires = Delivery::expiry_after(terms.ttl);
  if (expires != 0) terms.sent = Clock::now();
  const CreditId credit = last_credit_.fetch_add(1, std::memory_order_relaxed) + 1;
  const std::optional<BlockRef> own = owner_.issue(bytes, credit, terms);
  Message message = own ? Message{*own, bytes, {}} : holder_.forward(bytes, credit, terms);
  message.delivery = {message.block.id, self_, credit, driver->index(), {}, expires};
  return message;
}

Node::HoldRefs Node::open(std::span<const Message> messages, Duration timeout,
                          std::optional<int> device_index, const Opening& opening) {
  HoldRefs refs = open_unspent(messages, timeout, device_index, opening);
  // Last, so that a failure leaves every message as it was.
  holder_.spend(messages, Clock::now() + timeout);
  return refs;
}

void Node::spend(std::span<const Message> messages, bool strict, Duration timeout) {
  const Time deadline = Clock::now() + timeout;
  if (strict && !messages.empty()) {
    const Message& first = messages[0];
    first.block.id.owner == self_ ? owner_.redeem(first.delivery.credit)
                                  : holder_.redeem(first, deadline);
    messages = messages.subspan(1);
  }
  holder_.spend(messages, deadline);
}

Node::HoldRefs Node::open_unspent(std::span<const Message> messages, Duration timeout,
                                  std::optional<int> device_index, const Opening& opening) {
  const Time deadline = Clock::now() + timeout;
  HoldRefs refs;
  refs.reserve(messages.size());
  Driver* home = nullptr;
  Stream stream;
  for (const Message& message : messages) {
    if (home == nullptr || home->uuid() != message.block.device) {
      home = opening.only_to_keep ? &absent_driver(message) : &home_of(devices_, message.block);
    }
    const bool redirected = device_index && *device_index != message.delivery.device_index;
    Driver& target = redirected ? devices_.driver_at(*device_index) : *home;
    if (redirected) home->add_peer(target);
    if (stream.driver != &target) stream = current_stream(target);
    lock_contexts_for(*home);
    Hold& held = hold(message, *home, stream, opening, deadline);
    const Address start = held.range().start + (message.storage.start - message.block.range.start);
    refs.push_back(
        std::make_unique<HoldRef>(holder_, held, target, Range{start, message.storage.size}));
    if (redirected || held.first_import()) {
      Driver* const context = classic_context_of(held, *home);
      if (context != nullptr && context != &target) context->classic()->let_in(target.index());
    }
    holder_.order(held, message.delivery, stream, deadline);
  }
  return refs;
}

Driver& Node::absent_driver(const Message& message) {
  const Uuid& uuid = message.block.device;
  std::lock_guard lock(absent_mutex_);
  return absent_drivers_.try_emplace(uuid, message.delivery.device_index, uuid).first->second;
}

Hold& Node::hold(const Message& message, Driver& home, Stream stream, const Opening& opening,
                 Time deadline) try {
  // Nothing is mapped for our own block, so nothing else would check the message's addresses.
  if (message.block.id.owner == self_) owner_.validate(message.block, opening.of_publication);
  return holder_.hold(message, home, stream, opening, deadline);
} catch (const ShareError& error) {
  if (message.delivery.has_expired()) throw after_expiry(error, message);
  throw;
}

void Node::open_again(const Delivery& delivery, Duration timeout, const Opening& opening) {
  const Time deadline = Clock::now() + timeout;
  const auto [hold, drivers] = holder_.hold_again(delivery.block, opening, deadline);
  const auto undo = [this](Hold* held) { holder_.undo(*held); };
  const std::unique_ptr<Hold, decltype(undo)> held(hold, undo);
  for (Driver* driver : drivers) {
    const Stream stream = current_stream(*driver);
    holder_.record_stream(hold->range().start, stream);
    holder_.order(*hold, delivery, stream, deadline);
  }
  holder_.spend(delivery, 1, deadline);
}

void Node::revoke(const Delivery& delivery, Duration timeout) {
  if (delivery.block.owner == self_) return owner_.spend({delivery.credit, Spend::kAll});
  holder_.spend(delivery, Spend::kAll, Clock::now() + timeout);
}

size_t Node::revoke_older_than(Duration age) {
  return holder_.revoke_older_than(age) + owner_.revoke_older_than(age);
}

bool Node::is_released(const Delivery& delivery, bool strict, Duration timeout) {
  const References references =
      delivery.block.owner == self_
          ? owner_.inquire({delivery.block, delivery.sender, delivery.credit})
          : holder_.inquire(delivery, Clock::now() + timeout);
  return references.unreleased == 0 && (!strict || references.sent_on == 0);
}

uint64_t Node::references(Address address, Duration timeout) {
  if (const std::optional<BlockView> block = Heap::view(address)) {
    return block->slot == kNoSlot ? 1 : owner_.references(block->slot);
  }
  return holder_.references(address, Clock::now() + timeout).value_or(1);
}

Node::Residing Node::residences_under(Range bytes) {
  Node::Residing found;
  for (const ExportableExtent& own : owner_.extents_under(bytes)) {
    found.emplace_back(own.record.range, own.residence);
  }
  for (const auto& import : holder_.imports_under(bytes)) {
    found.emplace_back(Range{import->to_local(import->range().start), import->range().size},
                       import->residence());
  }
  return found;
}

void Node::prepare_to_exit() {
  const Time deadline = Clock::now() + kNoticeWait;
  while (holder_.has_notices() && Clock::now() < deadline &&
         sleep_unless_interrupted(EventLoop::kPollStep)) {
  }
  publications_.leave_names();
  endpoint_.rendezvous.leave(self_.name);
}

void Node::stop_serving() {
  publications_.leave_names();
  endpoint_.rendezvous.leave(self_.name);
  endpoint_.loop.stop();
  holder_.finish_closes(Clock::now() + TimerThread::kPatienceAtExit);
  residences_.stop();
  publications_.stop();
}

}  // namespace ipcrc
