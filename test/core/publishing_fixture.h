// Publications of one block, without Python's part.
#pragma once

#include "ipc/node.h"
#include "runtime/publishing.h"

namespace ipcrc {

inline constexpr Duration kPublishingTimeout = std::chrono::seconds(20);

inline NameKey key_for(uint64_t number) {
  NameKey key;
  key.fill('0');
  Peer::format_name(number).copy(key.data(), key.size());
  return key;
}

// It spends the message's read.
inline std::shared_ptr<Publication> publish_block(Runtime& runtime, const NameKey& key,
                                                  const Message& message) {
  TreeWriter tree;
  tree.add(Tag::kNone);
  const Ticket ticket{{{0, message.storage.size}}, {message}, tree.bytes()};
  auto publication = publish(runtime, "test", key, ticket.encode(), false, kPublishingTimeout);
  runtime.node().revoke(message.delivery, kPublishingTimeout);
  return publication;
}

struct Attached {
  std::shared_ptr<Publication> publication;
  std::unique_ptr<HoldRef> ref;
};

// Empty if the name is free.
inline Attached attach_block(Runtime& runtime, const NameKey& key) {
  Node& node = runtime.node();
  auto found = look_up(node.endpoint().rendezvous, key, kPublishingTimeout);
  if (!found) return {};
  const std::vector<Message> messages =
      published_ticket(found->file->ticket(), found->member).messages;
  auto publication = attach(runtime, key, std::move(*found), messages, {}, kPublishingTimeout);
  return {publication, std::move(node.open_unspent(messages, kPublishingTimeout).at(0))};
}

}  // namespace ipcrc
