// Why a message did not open. Each kind becomes a Python exception of its own.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>

namespace ipcrc {

class ShareError : public std::runtime_error {
 public:
  enum class Kind : uint32_t { kOther, kStaleMessage, kPeerGone, kBadMessage, kTimeout };

  ShareError(Kind kind, const std::string& text) : std::runtime_error(text), kind_(kind) {}
  Kind kind() const { return kind_; }

 private:
  Kind kind_;
};

struct BlockRef;
struct Message;
struct Peer;

ShareError stale_message(const BlockRef& block);
ShareError owner_gone(const BlockRef& block);
// What to say in place of `error`, which stopped the open of a message whose time limit has passed.
ShareError after_expiry(const ShareError& error, const Message& message);
ShareError peer_gone(const Peer& peer);
ShareError peer_silent(const Peer& peer);
ShareError another_user(const Peer& peer, unsigned asking_uid);
ShareError unmapped_user(const Peer& peer, unsigned seen_uid);
// `fault` completes "this message ...".
ShareError bad_message(const std::string& fault);

}  // namespace ipcrc
