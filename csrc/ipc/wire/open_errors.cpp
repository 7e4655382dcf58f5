#include "ipc/wire/open_errors.h"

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

ShareError after_expiry(const ShareError& error, const Message& message) {
  using Kind = ShareError::Kind;
  const bool forwarded = message.delivery.sender != message.block.id.owner;
  if (error.kind() == Kind::kPeerGone && !forwarded) {
    return {error.kind(), std::string(error.what()) + " The message has also expired."};
  }
  // A forwarder lets go of an ended owner's block when the message expires.
  if (error.kind() != Kind::kStaleMessage && error.kind() != Kind::kPeerGone) return error;
  return {Kind::kStaleMessage,
          "this message has expired, and " + message.delivery.sender.describe() +
              " no longer keeps its " + format_size(message.block.range.size) +
              " block. Open it sooner, or send it with a longer ttl or TORCH_IPCRC_MESSAGE_TTL."};
}

ShareError no_reads_left() {
  return {ShareError::Kind::kStaleMessage,
          "this ticket is strict, and has no reads left: it has been opened by all its readers, "
          "was revoked, or has expired. Ask its sender for a new one."};
}

ShareError asleep_here(const std::string& region) {
  return {ShareError::Kind::kOther, "this tensor is asleep in region '" + region +
                                        "', so it can't be sent. Call wake('" + region +
                                        "') first."};
}

ShareError own_block_asleep(const std::string& region) {
  return {ShareError::Kind::kOther,
          "this message is for a tensor that is asleep in this process's region '" + region +
              "'. Call wake('" + region + "'), and open it again; nothing was lost."};
}

ShareError asleep_everywhere(const std::string& region) {
  return {ShareError::Kind::kOther,
          "this message is for a tensor of its owner's region '" + region +
              "', which is asleep in every process that has it. Call wake() in one of them, and "
              "open it again; nothing was lost."};
}

ShareError wake_timed_out(const std::string& region) {
  return {ShareError::Kind::kTimeout,
          "shared memory of region '" + region +
              "' can't be woken now: the process that is copying it, or that alone has it, does "
              "not answer. If that is stopped, continue it; if it is another user's, name this one "
              "in its TORCH_IPCRC_ALLOW_UIDS. Then try again; nothing was lost."};
}

ShareError classic_owner_gone() {
  return {ShareError::Kind::kPeerGone,
          "this block is classic memory, which can't be opened once its owner has ended. Send a "
          "clone, or have the owner allocate it inside a region of mapped memory."};
}

ShareError classic_needs_context() {
  return {ShareError::Kind::kOther,
          "this is classic memory, which only a process with a CUDA context can have. Allocate it "
          "inside a region of mapped memory."};
}

ShareError classic_refused(const std::string& reason) {
  return {ShareError::Kind::kOther,
          reason +
              ". Between containers, CUDA opens it only if they share their IPC and PID "
              "namespaces. Mapped memory needs neither."};
}

ShareError closed_publication() {
  return {ShareError::Kind::kOther, "this publication is closed. Call attach() to open it again."};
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

ShareError unmapped_user(const Peer& peer, unsigned seen_uid) {
  return {ShareError::Kind::kOther,
          peer.describe() + " belongs to another user. Its user namespace shows this one as " +
              std::to_string(seen_uid) +
              ", like every user that it does not map. Run both as one user, or map this one "
              "there and name it in TORCH_IPCRC_ALLOW_UIDS."};
}

}  // namespace ipcrc
