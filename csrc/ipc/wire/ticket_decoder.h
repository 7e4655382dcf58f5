// From a checked ticket back to the caller's structure.
#pragma once

#include "ipc/wire/ticket.h"

namespace ipcrc {

// Reads a tree from Ticket::decode() or from a TicketEncoder, and resolves its repeats. A copy of
// an `Object` refers to the same object.
template <class Object>
class TreeDecoder {
 public:
  explicit TreeDecoder(std::string_view tree) : tree_(tree) {}

  // `make(item)` makes the object for any item but a repeat. For a container it calls next() once
  // for each item inside.
  template <class Make>
  Object next(Make make) {
    const TreeReader::Item item = tree_.next();
    if (item.tag == Tag::kRepeat) return repeatable_[item.number];
    Object object = make(item);
    if (is_repeatable(item.tag, item.number)) repeatable_.push_back(object);
    return object;
  }

 private:
  TreeReader tree_;
  std::vector<Object> repeatable_;
};

// Opens a ticket's storages, builds its structure on them, and then spends one read of each
// message. If opening or building throws, the ticket can be received again. `receiver` has:
//   Storage
//   open_unspent(messages)            a vector with a reference to each message's block
//   storage_on(reference)             these two return a Storage
//   storage_without_data(record)
//   build(tree, storages)             the result
//   spend(messages, strict)
template <class Receiver>
auto receive_ticket(const Ticket& ticket, Receiver receiver) {
  auto refs = receiver.open_unspent(ticket.messages);
  auto ref = refs.begin();
  std::vector<typename Receiver::Storage> storages;
  storages.reserve(ticket.storages.size());
  for (const StorageRecord record : ticket.storages) {
    storages.push_back(record.has_data() ? receiver.storage_on(std::move(*ref++))
                                         : receiver.storage_without_data(record));
  }
  auto result = receiver.build(ticket.tree, storages);
  receiver.spend(ticket.messages, ticket.strict);
  return result;
}

}  // namespace ipcrc
