#include "window/window.h"

#include "os/report.h"

namespace ipcrc {
namespace {

using Kind = ShareError::Kind;

constexpr char kOfferKind = 'W';

}  // namespace

Window::Window(Node& node, ChannelTable& channel_table, const Spec& spec)
    : node_(node), channel_table_(channel_table), spec_(spec), ranks_(spec.size) {
  const Node::Outgoing outgoing{spec.buffer, &spec.driver};
  if (spec.buffer.size > 0) {
    message_ = is_capturing(current_stream(spec.driver))
                   ? node.send_unordered(outgoing, spec.size)
                   : node.send({&outgoing, 1}, spec.size, Terms::kForever)[0];
  }
  try {
    use_current_stream();
    channels_ = channel_table.take(spec.size, key_);
  } catch (...) {
    finish_connecting();
    throw;
  }
  if (const std::optional<BlockView> block = Heap::view(spec.buffer.start); block && !spec.owning) {
    kept_pool_ = block->pool;
    pools_ = &Heap::of(spec.buffer.start)->private_pools();
    if (kept_pool_ != kDefaultPool) pools_->retain(kept_pool_);
  }
}

Window::~Window() {
  for (size_t i = 0; i < ranks_.size(); ++i) {
    Rank& rank = ranks_[i];
    if (rank.to.on_host) rank.to->key.store(0);
    channel_table_.give_back(channels_[i], rank.records);
    if (rank.ref) HoldRef::undo(std::move(rank.ref));
  }
  if (kept_pool_ != kDefaultPool) pools_->release(kept_pool_);
}

std::string Window::offer() const {
  EnvelopeWriter to(kOfferKind);
  to.add(node_.endpoint().self).add(key_).add(static_cast<uint64_t>(spec_.owning));
  for (const uint32_t channel : channels_) to.add(channel);
  if (message_) message_->write(to);
  return to.seal();
}

void Window::connect(uint32_t index, std::string_view offer, Duration timeout) {
  Rank& rank = ranks_.at(index);
  EnvelopeReader from(offer, kOfferKind);
  rank.peer = from.take<Peer>();
  uint64_t key = from.take<uint64_t>();
  const bool owning = from.take<uint64_t>() != 0;
  Reader channels(from.take_bytes(spec_.size * sizeof(uint32_t)));
  channels.take_bytes(spec_.rank * sizeof(uint32_t));
  const std::optional<Message> message =
      from.done() ? std::nullopt : std::optional(Message::read(from));

  const bool self = index == spec_.rank;
  try {
    if (!self && !(rank.records = node_.holder().records_of(rank.peer, Clock::now() + timeout))) {
      rank.fault =
          "it is on another host, or in another container. Use collectives on the buffer, or give "
          "containers one TORCH_IPCRC_DIR.";
      return;
    }
    rank.from = channel_table_.channel(channel_table_.own(), channels_[index], spec_.driver);
    const ChannelRef to =
        channel_table_.channel(self ? channel_table_.own() : rank.records->channel_table,
                               channels.take<uint32_t>(), spec_.driver);
    if (!to->key.compare_exchange_strong(key, key | 1)) throw peer_silent(rank.peer);
    rank.to = to;
    if (message) open_buffer(rank, *message, owning, timeout);
  } catch (const ShareError& error) {
    if (error.kind() != Kind::kOther) throw;
    rank.fault = error.what();
  } catch (const std::runtime_error& error) {
    rank.fault = error.what();
  }
}

void Window::open_buffer(Rank& rank, Message message, bool owning, Duration timeout) {
  // No device has this number, so the block is opened for ours.
  message.delivery.device_index = INT32_MIN;
  const Stream stream = current_stream(spec_.driver);
  if (!rank.records || is_capturing(stream)) message.delivery.fences.clear();
  std::unique_ptr<HoldRef> ref = std::move(
      node_.open({&message, 1}, timeout, spec_.driver.index(), {&Opening::kNeverSleeping})[0]);
  if (owning) {
    message.delivery.fences.clear();
    rank.message = message;
    rank.buffer = ref->bytes();
    rank.ref = std::move(ref);
    return;
  }
  rank.imports = ref->map_uncached(message, timeout);
  rank.buffer = ref->bytes();
  if (!rank.imports.empty()) rank.buffer.start = rank.imports[0]->to_local(message.storage.start);
  // A drop would wait for the end of a capture, and the block could not be reused in it.
  HoldRef::undo(std::move(ref));
}

void Window::finish_connecting() {
  // Gives up the reads that ranks out of reach have not spent.
  if (message_) node_.revoke(std::exchange(message_, {})->delivery, Duration::zero());
}

ShareError Window::broken(const Rank& rank) const {
  const std::string who =
      "rank " + std::to_string(&rank - ranks_.data()) + " (" + rank.peer.describe() + ")";
  const std::string loss =
      rank.from->abandoned.load()
          ? " A stream that waited for its signal was let go, so the buffer may be incomplete."
          : "";
  if (rank.from->broken.load() == Channel::kTimedOut) {
    return {Kind::kTimeout,
            who + " sent no signal within TORCH_IPCRC_STREAM_TIMEOUT." + loss +
                " Register a new window, and raise that setting if the rank was only slow."};
  }
  return {Kind::kPeerGone, who + " has ended." + loss + " Make a new group and window without it."};
}

Window::Rank& Window::usable(int64_t index, bool to_wait) {
  if (index < 0 || index >= spec_.size) {
    throw std::invalid_argument("this window has no rank " + std::to_string(index) +
                                ". Give one from 0 to " + std::to_string(spec_.size - 1) +
                                ", counted within its group.");
  }
  std::unique_lock lock(mutex_);
  for (Rank& any : ranks_) {
    if (!any.to.on_host || any.from->abandoned.load() == 0) continue;
    if (!std::exchange(any.abandonment_reported, true)) throw broken(any);
  }
  lock.unlock();

  Rank& rank = ranks_[index];
  if (!rank.to.on_host) {
    throw ShareError(Kind::kOther,
                     "rank " + std::to_string(index) + " can't be reached: " + rank.fault);
  }
  const bool lost = rank.from->broken.load() != Channel::kWhole ||
                    (rank.records && rank.records->watch.hung_up());
  // A lost rank's last signals still count.
  if (lost && !(to_wait && rank.from->has_signal())) throw broken(rank);
  return rank;
}

Range Window::checked_buffer(const Rank& rank) const {
  if (!rank.fault.empty()) {
    throw ShareError(Kind::kOther, "that rank's buffer can't be mapped here: " + rank.fault);
  }
  const bool kept = rank.ref || !rank.imports.empty() || kept_pool_ != kDefaultPool;
  if (!kept && rank.buffer.size > 0 && !Heap::has_block(rank.buffer)) {
    throw ShareError(Kind::kStaleMessage,
                     "this rank has freed the buffer of its window. Keep the tensor alive, or "
                     "register it with owning=True.");
  }
  return rank.buffer;
}

StreamHandle Window::use_current_stream() {
  const Stream stream = current_stream(spec_.driver);
  if (is_capturing(stream)) {
    spec_.driver.streams()->keep_in_graph(stream.handle, graph_token_);
  } else {
    std::lock_guard lock(mutex_);
    used_streams_.add(stream);
  }
  return stream.handle;
}

void Window::put(int64_t index, size_t offset, Range from) {
  const Range buffer = checked_buffer(usable(index));
  if (!Range{0, buffer.size}.contains({offset, from.size})) {
    throw std::invalid_argument("this put goes past the end of the buffer");
  }
  if (from.size == 0) return;
  if (spec_.kernels) return spec_.kernels->copy(use_current_stream(), buffer.start + offset, from);
  std::memmove(pointer_at(buffer.start + offset), pointer_at(from.start), from.size);
}

void Window::signal(int64_t index) {
  const ChannelRef to = usable(index).to;
  spec_.kernels ? spec_.kernels->signal(use_current_stream(), to.on_device) : to->signal();
}

bool Window::wait_signal(int64_t index, Duration limit) {
  const ChannelRef from = usable(index, /*to_wait=*/true).from;
  if (!spec_.kernels) return from->take(limit);
  const StreamHandle stream = use_current_stream();
  Streams& streams = *spec_.driver.streams();
  streams.write_word(stream, from.on_device + offsetof(Channel, waiting), 1);
  streams.wait_word(stream, from.on_device + offsetof(Channel, wakeup), 1);
  spec_.kernels->take(stream, from.on_device);
  return true;
}

Range Window::buffer_of(int64_t index) {
  const Range buffer = checked_buffer(usable(index));
  use_current_stream();
  return buffer;
}

std::unique_ptr<HoldRef> Window::hold_ref_of(int64_t index) {
  const std::optional<Message>& message = usable(index).message;
  if (!message) return nullptr;
  // It is mapped already, so this asks nobody.
  return std::move(
      node_.open({&*message, 1}, Duration::zero(), spec_.driver.index(), {nullptr})[0]);
}

void Window::pin() {
  std::lock_guard lock(mutex_);
  ++pins_;
}

void Window::unpin() {
  // If recording a fence fails, the window stays until the process ends, which is safe.
  use_current_stream();
  std::unique_lock lock(mutex_);
  const StreamSet streams = used_streams_;
  lock.unlock();
  std::vector<StreamFence> fences;
  for (const Stream stream : streams) {
    const std::optional<StreamFence> fence = node_.fences().record(stream);
    if (fence) {
      fences.push_back(*fence);
    } else if (stream.lasts) {
      spec_.driver.streams()->keep_in_graph(stream.handle, graph_token_);
    } else if (!is_capturing(current_stream(spec_.driver))) {
      // Another thread is capturing, so nothing can say when that stream is done.
      return;
    }
  }
  lock.lock();
  std::erase_if(last_uses_, [this](StreamFence fence) { return node_.fences().passed(fence); });
  last_uses_.insert(last_uses_.end(), fences.begin(), fences.end());
  --pins_;
}

bool Window::is_done() {
  std::lock_guard lock(mutex_);
  return pins_ == 0 && !in_graphs() && std::ranges::all_of(last_uses_, [this](StreamFence fence) {
           return node_.fences().passed(fence);
         });
}

void Window::watch_ranks(Duration timeout) {
  if (!spec_.kernels) return;
  const Time now = Clock::now();
  std::lock_guard lock(mutex_);
  for (Rank& rank : ranks_) {
    if (!rank.to.on_host || rank.from->broken.load() != Channel::kWhole) continue;
    const uint64_t taken = rank.from->taken.load();
    const bool stuck = rank.from->waiting.load() != 0;
    if (!stuck || std::exchange(rank.taken_then, taken) != taken) rank.waiting_since = kNever;
    if (stuck) rank.waiting_since = std::min(rank.waiting_since, now);

    // A dying rank's kernels may still put and signal.
    const bool gone = rank.records && rank.records->watch.hung_up() && rank.records->watch.gone();
    if (!gone && !(stuck && now - rank.waiting_since >= timeout)) continue;
    const bool released = stuck && !rank.from->has_signal();
    rank.from->break_off(gone ? Channel::kPeerGone : Channel::kTimedOut);
    // The program may only replay graphs, and so never make the call that raises.
    if (released)
      report(std::string("a stream goes on without the signal that it waited for: ") +
             broken(rank).what());
  }
}

}  // namespace ipcrc
