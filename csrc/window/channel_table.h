// This process's channels, and its view of its peers'. Thread-safe.
#pragma once

#include "ipc/transport/connection.h"
#include "os/mutex.h"
#include "window/channel.h"

namespace ipcrc {

// One channel, as the host and a device know it.
struct ChannelRef {
  Channel* on_host = nullptr;
  Address on_device = 0;

  Channel* operator->() const { return on_host; }
};

class ChannelTable {
 public:
  static constexpr uint32_t kChannels = Endpoint::kChannelTableBytes / sizeof(Channel);
  using Memory = std::shared_ptr<const SharedMemory>;

  explicit ChannelTable(const Descriptor& file);

  const Memory& own() const { return own_; }
  // Throws BadMessage for an index that is out of range.
  ChannelRef channel(const Memory& table, uint32_t index, Driver& driver);

  // Channels with no signals, which a sender that knows `key` can join.
  std::vector<uint32_t> take(size_t count, uint64_t key);
  // The channel is reused once its sender has left it, or is gone. `sender` may be null.
  void give_back(uint32_t index, std::shared_ptr<const PeerRecords> sender);

 private:
  Channel& own_channel(uint32_t index) const { return own_->as<Channel>()[index]; }

  const Memory own_;
  Mutex<LockRank::kChannelTable> mutex_;
  std::vector<uint32_t> free_;
  std::map<uint32_t, std::shared_ptr<const PeerRecords>> still_joined_;
  // Attachments are never undone: unpinning host memory waits for every stream, and one may wait
  // for us.
  std::map<std::pair<Memory, Streams*>, Address> attached_;
};

}  // namespace ipcrc
