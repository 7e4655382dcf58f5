#include "window/channel_table.h"

#include <numeric>

namespace ipcrc {

ChannelTable::ChannelTable(const Descriptor& file)
    : own_(std::make_shared<SharedMemory>(file, Endpoint::kChannelTableBytes)), free_(kChannels) {
  std::iota(free_.rbegin(), free_.rend(), 0);
}

ChannelRef ChannelTable::channel(const Memory& table, uint32_t index, Driver& driver) {
  require_in_range(index < kChannels);
  ChannelRef channel{table->as<Channel>() + index};
  Streams* streams = driver.streams();
  if (streams == nullptr) return channel;
  std::lock_guard lock(mutex_);
  Address& start = attached_[{table, streams}];
  if (start == 0) start = streams->attach(table->as<void>(), Endpoint::kChannelTableBytes);
  channel.on_device = start + index * sizeof(Channel);
  return channel;
}

std::vector<uint32_t> ChannelTable::take(size_t count, uint64_t key) {
  std::lock_guard lock(mutex_);
  std::erase_if(still_joined_, [this](const auto& entry) {
    const auto& [index, sender] = entry;
    const bool left = own_channel(index).key.load() == 0 || (sender && sender->watch.gone());
    if (left) free_.push_back(index);
    return left;
  });
  if (count > free_.size()) {
    throw ShareError(ShareError::Kind::kOther,
                     "a process's windows can have " + std::to_string(kChannels) +
                         " ranks in all, and that is reached. Deregister some on every rank, and "
                         "delete the graphs that use them.");
  }
  const std::vector<uint32_t> taken(free_.end() - std::make_signed_t<size_t>(count), free_.end());
  free_.resize(free_.size() - count);
  for (const uint32_t index : taken) std::construct_at(&own_channel(index))->key.store(key);
  return taken;
}

void ChannelTable::give_back(uint32_t index, std::shared_ptr<const PeerRecords> sender) {
  // Unless the sender has joined, it no longer can.
  Word& key = own_channel(index).key;
  uint64_t unjoined = key.load() & ~uint64_t{1};
  key.compare_exchange_strong(unjoined, 0);
  std::lock_guard lock(mutex_);
  still_joined_.emplace(index, std::move(sender));
}

}  // namespace ipcrc
