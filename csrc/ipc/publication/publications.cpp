#include "ipc/publication/publications.h"

#include "ipc/transport/identity.h"

namespace ipcrc {
namespace {

constexpr Duration kWatchingStep = std::chrono::milliseconds(10);
constexpr size_t kMostLeftAttached = 16;

}  // namespace

struct Publications::Name {
  ~Name() {
    sockets.clear();
    rendezvous.sweep(key);
  }

  const Rendezvous& rendezvous;
  NameKey key;
  std::vector<Socket> sockets;
};

Publications::Publications(Endpoint& endpoint)
    : endpoint_(endpoint), watcher_("ipcrc-members", [this] { return check_members(); }) {}

std::shared_ptr<Seating> Publications::add(std::unique_ptr<PublicationFile> file) {
  const auto seating = std::make_shared<Seating>(std::move(file), endpoint_.self);
  std::lock_guard lock(mutex_);
  members_[seating.get()] = {seating};
  return seating;
}

void Publications::listen(const std::shared_ptr<Seating>& seating, const NameKey& key,
                          std::vector<Socket> sockets) {
  const std::shared_ptr<Name> name(new Name{endpoint_.rendezvous, key, std::move(sockets)});
  std::lock_guard lock(mutex_);
  members_.at(seating.get()).name = name;
  for (const Socket& socket : name->sockets) {
    loop().watch(socket.fd(),
                 [this, weak = std::weak_ptr(seating), name, &socket] { greet(weak, socket); });
  }
}

// Every member is woken, and one gets the connection.
void Publications::greet(const std::weak_ptr<Seating>& weak, const Socket& listener) {
  const std::shared_ptr<Seating> seating = weak.lock();
  if (!seating) return;
  if (seating->file().records().replaced.load() != 0) return stop_listening(seating.get());
  if (const PacketSocket socket = listener.accept())
    socket.send(Packet(Greeting{endpoint_.self.name, endpoint_.self.pid}));
}

void Publications::stop_listening(const Seating* seating) noexcept {
  std::unique_lock lock(mutex_);
  const auto member = members_.find(seating);
  const std::shared_ptr<Name> name =
      member == members_.end() ? nullptr : std::move(member->second.name);
  lock.unlock();
  if (!name) return;
  for (const Socket& socket : name->sockets) loop().unwatch(socket.fd());
}

void Publications::remove(const Seating& seating) noexcept try {
  std::unique_lock lock(mutex_);
  members_.at(&seating).removed = true;
  lock.unlock();
  if (check_members() != kNever) watch();
} catch (const std::exception&) {
  // With no thread, the seat stays until this process ends.
}

Packet Publications::answer(const Lookup& lookup) {
  std::lock_guard lock(mutex_);
  for (const auto& [address, member] : members_) {
    const auto& [seating, name, removed] = member;
    if (!name || name->key != lookup.key || seating->file().records().replaced.load() != 0)
      continue;
    Packet found(Found{endpoint_.self, name->sockets.size()});
    found.files.push_back(make_proof({lookup.challenge, 0, 0}));
    found.files.push_back(seating->file().for_peer());
    for (const Socket& socket : name->sockets)
      found.files.push_back(Descriptor::duplicate(socket.fd()));
    return found;
  }
  throw peer_gone(endpoint_.self);
}

bool Publications::enter(const Claim& claim) {
  bool nested = false;
  std::lock_guard lock(mutex_);
  for (const Claim* outer : claims_) {
    if (!outer->is_beside(claim)) continue;
    if (claim.writes || outer->writes) {
      throw ShareError(ShareError::Kind::kOther,
                       std::string(claim.writes ? "writing()" : "reading()") + " inside " +
                           (outer->writes ? "writing()" : "reading()") +
                           " of the same publication would wait for ever, since this thread has "
                           "the turn. Leave the outer block first.");
    }
    // A signal handler may ask while its thread still waits.
    nested |= outer->entered;
  }
  claims_.push_back(&claim);
  return nested;
}

bool Publications::leave(const Claim& claim) noexcept {
  std::lock_guard lock(mutex_);
  std::erase(claims_, &claim);
  return std::ranges::any_of(
      claims_, [&](const Claim* one) { return one->is_beside(claim) && one->entered; });
}

void Publications::watch() {
  watcher_.run_by(Clock::now() + kWatchingStep);
}

Time Publications::check_members() {
  bool again = false;
  std::lock_guard lock(mutex_);
  for (auto member = members_.begin(); member != members_.end();) {
    Seating& seating = *member->second.seating;
    const bool busy = seating.is_busy();
    try {
      if (busy) seating.reap();
    } catch (const std::system_error&) {
      // Descriptors have run out for now.
    }
    again |= busy;
    if (busy || !member->second.removed) {
      ++member;
      continue;
    }
    if (Seating::Attached attached = seating.attached(); attached.memory)
      attached_.push_back(attached);
    member = members_.erase(member);
  }
  return again ? Clock::now() + kWatchingStep : kNever;
}

bool Publications::fences_passed() {
  std::lock_guard lock(mutex_);
  return std::ranges::none_of(members_,
                              [](const auto& one) { return one.second.seating->has_own_fences(); });
}

std::vector<Seating::Attached> Publications::take_attached() {
  std::lock_guard lock(mutex_);
  return attached_.size() > kMostLeftAttached ? std::exchange(attached_, {})
                                              : std::vector<Seating::Attached>();
}

void Publications::leave_names() {
  std::unique_lock lock(mutex_);
  std::vector<const Seating*> all;
  for (const auto& [seating, member] : members_) all.push_back(seating);
  lock.unlock();
  for (const Seating* seating : all) stop_listening(seating);
}

}  // namespace ipcrc
