#include "driver/driver.h"

#include <algorithm>
#include <stdexcept>

namespace ipcrc {

std::string format_uuid(const Uuid& uuid) {
  static constexpr char kDigits[] = "0123456789abcdef";
  std::string text = "GPU";
  for (size_t i = 0; i < uuid.size(); ++i) {
    if (i == 0 || i == 4 || i == 6 || i == 8 || i == 10) text += '-';
    text += kDigits[uuid[i] / 16];
    text += kDigits[uuid[i] % 16];
  }
  return text;
}

void Driver::grant(Range range) {
  open_for_self(range);
  std::lock_guard lock(grants_mutex_);
  for (Driver* peer : peers_) peer->open_for_self(range);
  granted_.insert(range);
}

void Driver::forget_grant(Range range) noexcept {
  std::lock_guard lock(grants_mutex_);
  granted_.erase(range);
}

void Driver::add_peer(Driver& peer) {
  std::lock_guard lock(grants_mutex_);
  if (&peer == this || std::find(peers_.begin(), peers_.end(), &peer) != peers_.end()) return;
  if (!peer.can_reach(*this)) {
    throw std::runtime_error("GPU " + std::to_string(peer.index()) +
                             " has no peer access to the memory of GPU " + std::to_string(index()) +
                             ". Use the tensor on its own GPU, and copy it from there.");
  }
  for (const Range range : granted_) peer.open_for_self(range);
  peers_.push_back(&peer);
}

std::vector<Driver*> Driver::peers() {
  std::lock_guard lock(grants_mutex_);
  return peers_;
}

void StreamSet::add(Stream stream) {
  if (stream.driver->streams() == nullptr) return;
  if (std::find(begin(), end(), stream) == end()) streams_.push_back(stream);
}

}  // namespace ipcrc
