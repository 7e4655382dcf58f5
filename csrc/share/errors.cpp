#include "share/errors.h"

#include "share/message.h"

namespace ipcrc {
namespace {

std::string message_for(const BlockRef& block) {
  return "this message is for a " + format_size(block.range.size) + " block";
}

}  // namespace

ShareError stale_message(const BlockRef& block) {
  return {ShareError::Kind::kStaleMessage,
          message_for(block) + " that " + block.id.owner.describe() +
              " has since freed. Keep the tensor alive until it is opened, or send it with "
              "share(tensor, readers=N)."};
}

ShareError owner_gone(const BlockRef& block) {
  return {ShareError::Kind::kPeerGone,
          message_for(block) + " of " + block.id.owner.describe() +
              ", which has ended, or can't be reached from here. Keep the sender running until its "
              "messages are opened; drain() waits for that. Between containers, set "
              "TORCH_IPCRC_DIR on both sides."};
}

ShareError peer_gone(const Peer& peer) {
  return {ShareError::Kind::kPeerGone,
          peer.describe() + " has ended, so it can't answer. Tensors that are open stay valid."};
}

ShareError peer_silent(const Peer& peer) {
  return {ShareError::Kind::kTimeout,
          peer.describe() +
              " did not answer in time. If it is stopped, continue it and try again; nothing was "
              "lost."};
}

ShareError another_user(const Peer& peer, unsigned asking_uid) {
  return {ShareError::Kind::kOther,
          peer.describe() + " belongs to another user. To let this one in, start it with " +
              "TORCH_IPCRC_ALLOW_UIDS=" + std::to_string(asking_uid) + "."};
}

ShareError bad_message(const std::string& fault) {
  return {ShareError::Kind::kBadMessage,
          "this message " + fault +
              ". Pass it on unchanged, and run the same version of torch_ipcrc on both sides."};
}

}  // namespace ipcrc
