// One process's end of sharing: it is an owner, a holder, and a server to its peers. Making one
// starts a thread and opens a socket, so the runtime does that at the first send, open or sleep.
// Thread-safe.
#pragma once

#include <span>

#include "driver/absent_driver.h"
#include "driver/devices.h"
#include "ipc/holder/hold_ref.h"
#include "ipc/server.h"
#include "ipc/settings.h"

namespace ipcrc {

// The block's home: the device on which it lies. Throws if this process can't see that device.
Driver& home_of(Devices& devices, const BlockRef& block);

class Node {
 public:
  // Bytes to send, and the device whose current stream has written them.
  struct Outgoing {
    Range bytes;
    Driver* driver;
  };
  using Residing = std::vector<std::pair<Range, ResidencePtr>>;
  using HoldRefs = std::vector<std::unique_ptr<HoldRef>>;

  // What the rest of the process does for it.
  struct Hooks {
    Server::AddUsage add_usage;
    Residences::Save save;
  };

  Node(Devices& devices, StreamFences& fences, const SharingSettings& settings, Hooks hooks);
  ~Node() { stop_serving(); }

  const SharingSettings& settings() const { return settings_; }
  StreamFences& fences() const { return fences_; }
  const Endpoint& endpoint() const { return endpoint_; }
  Residences& residences() { return residences_; }
  Publications& publications() { return publications_; }
  Owner& owner() { return owner_; }
  Holder& holder() { return holder_; }
  Server& server() { return server_; }

  // Sends all or nothing, and does not wait for any device.
  std::vector<Message> send(std::span<const Outgoing> outgoing, uint32_t reads,
                            std::optional<Duration> ttl);
  // The same for one range, with no fence, so that it works during a capture.
  Message send_unordered(Outgoing outgoing, uint32_t reads) { return send_one(outgoing, {reads}); }

  // Opens all or nothing. If `device_index` differs from the sender's number for the device, they
  // are mapped for that one; otherwise for the device that they lie on.
  HoldRefs open(std::span<const Message> messages, Duration timeout,
                std::optional<int> device_index = std::nullopt, const Opening& opening = {});
  // The same, for a caller whose own work can still fail, and that then calls spend().
  HoldRefs open_unspent(std::span<const Message> messages, Duration timeout,
                        std::optional<int> device_index = std::nullopt,
                        const Opening& opening = {});
  // One read of each. If they are `strict`, it throws, and spends none, unless the first has one.
  void spend(std::span<const Message> messages, bool strict, Duration timeout);
  // Another open of a block that has a storage here already: it only spends, and orders the current
  // stream of the device that the cached storage is for.
  void open_again(const Delivery& delivery, Duration timeout, const Opening& opening = {});

  void revoke(const Delivery& delivery, Duration timeout);
  size_t revoke_older_than(Duration age);
  // Whether the message has no reads left, and its block no holder. If it is `strict`, the messages
  // in which other holders have sent the block on must have none either.
  bool is_released(const Delivery& delivery, bool strict, Duration timeout);
  // Messages sent from here that have reads left.
  size_t unopened() { return owner_.unopened() + holder_.unopened(); }
  uint64_t references(Address address, Duration timeout);

  // The residences under `bytes` of a shared or received block, each with its addresses here. One
  // that can't sleep is null.
  Residing residences_under(Range bytes);
  void run_signal_handlers() { endpoint_.loop.run_signal_handlers(); }

  // Waits a moment for peers to take this process's unsent notices, and removes its socket from the
  // folder.
  void prepare_to_exit();
  // For the end of the process, when no thread of ours may call a driver.
  void stop_serving();

 private:
  Time tick();
  void lock_contexts_for(const Driver& driver);
  Message send_one(Outgoing outgoing, Terms terms);
  std::vector<PeerFence> fences_of_send(Address address, Stream stream, StreamFence own);
  Hold& hold(const Message& message, Driver& home, Stream stream, const Opening& opening,
             Time deadline);
  Driver& absent_driver(const Message& message);

  Devices& devices_;
  StreamFences& fences_;
  const SharingSettings settings_;

  std::atomic<bool> contexts_locked_ = false;
  // Relaxed: it orders nothing.
  std::atomic<CreditId> last_credit_ = Peer::random().name;
  Endpoint endpoint_;
  const Peer& self_ = endpoint_.self;
  LeafMutex absent_mutex_;
  std::map<Uuid, AbsentDriver> absent_drivers_;
  Residences residences_;
  Owner owner_;
  Holder holder_;
  Publications publications_;
  Server server_;
};

}  // namespace ipcrc
