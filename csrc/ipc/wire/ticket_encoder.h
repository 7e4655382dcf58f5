// Makes a ticket of a structure that the caller walks. It writes a repeated object once, numbers
// the storages, and enforces the limits on depth and size. Not thread-safe.
#pragma once

#include <algorithm>

#include "ipc/wire/ticket.h"

namespace ipcrc {

// `Source` describes the caller's objects, and has:
//   Handle                              a borrowed reference to an object
//   Owned, static Owned own(Handle)     a reference that keeps the object alive
//   Storage                             a reference that keeps a storage alive
//   static const void* identity(...)    of a Handle, and of a Storage
//   static StorageRecord record_of(const Storage&)
//   Map<Value>                          a hash map from identities
//
// The add functions throw std::invalid_argument at a limit. The encoder is unusable after that.
template <class Source>
class TicketEncoder {
 public:
  using Handle = typename Source::Handle;
  using Storage = typename Source::Storage;

  // A ticket that still lacks its messages, one for each of `to_send`.
  struct Draft {
    Ticket ticket;
    std::vector<Storage> to_send;
  };

  explicit TicketEncoder(size_t size_limit = Ticket::kLargest) : size_limit_(size_limit) {}

  // False for text too short to be repeatable, which needs no add_repeat(). A character has at most
  // 4 bytes.
  static bool text_may_repeat(size_t characters) { return characters >= kLongBytes / 4; }

  // Adds a reference to `object` and returns true, if it was added in full before and is
  // repeatable. Try this before add_bytes(), add_tensor() or add_container().
  bool add_repeat(Handle object) {
    const auto entry = repeatable_by_identity_.find(Source::identity(object));
    if (entry == repeatable_by_identity_.end()) return false;
    descend(entry->second.levels);
    add_number(Tag::kRepeat, entry->second.index);
    return true;
  }

  void add_none() { add_number(Tag::kNone, 0); }

  void add_number(Tag tag, uint64_t number) {
    tree_.add(tag, number);
    check_size();
  }

  void add_bytes(Tag tag, Handle object, std::string_view bytes) {
    tree_.add(tag, bytes);
    if (is_repeatable(tag, bytes.size())) remember(object, 0);
    check_size();
  }

  void add_tensor(Handle object, const Storage& storage, uint32_t flags, uint32_t dtype,
                  const Geometry& geometry) {
    const auto [entry, is_new] =
        storage_indexes_.emplace(Source::identity(storage), storages_.size());
    if (is_new) storages_.push_back(storage);
    tree_.add({entry->second, flags, dtype}, geometry);
    remember(object, 0);
    check_size();
  }

  // `add_items()` must add exactly `count` items.
  template <class AddItems>
  void add_container(Tag tag, Handle object, size_t count, AddItems add_items) {
    const size_t deepest_outside = std::exchange(deepest_, depth_);
    descend(1);
    add_number(tag, count);
    ++depth_;
    add_items();
    --depth_;
    // Only a finished container is repeatable, so one that contains itself ends at the depth limit.
    remember(object, deepest_ - depth_);
    deepest_ = std::max(deepest_, deepest_outside);
  }

  std::string_view tree() const { return tree_.bytes(); }
  // Each once, in the order of their first tensors.
  const std::vector<Storage>& storages() const { return storages_; }

  // Moves the storages out. The ticket's tree stays in this encoder, which must outlive it.
  Draft finish() {
    Draft draft{{{}, {}, tree()}, {}};
    for (Storage& storage : storages_) {
      draft.ticket.storages.push_back(Source::record_of(storage));
      if (draft.ticket.storages.back().has_data()) draft.to_send.push_back(std::move(storage));
    }
    return draft;
  }

 private:
  struct Repeatable {
    uint32_t index;
    // A repeat nests as deeply as the item that it stands for.
    uint32_t levels;
  };

  void remember(Handle object, uint32_t levels) {
    repeatable_by_identity_.emplace(Source::identity(object),
                                    Repeatable{static_cast<uint32_t>(repeatable_.size()), levels});
    repeatable_.push_back(Source::own(object));
  }

  void descend(size_t levels) {
    deepest_ = std::max(deepest_, depth_ + levels);
    if (deepest_ > Ticket::kDeepest) Ticket::throw_too_deep();
  }

  void check_size() const {
    if (Ticket::size_bound(tree().size(), storages_.size()) > size_limit_) {
      Ticket::throw_too_large(size_limit_);
    }
  }

  const size_t size_limit_;
  TreeWriter tree_;
  // How many containers are open.
  size_t depth_ = 0;
  // The deepest level reached inside the innermost open container, counted from the root.
  size_t deepest_ = 0;
  std::vector<Storage> storages_;
  typename Source::template Map<uint32_t> storage_indexes_;
  // These stay alive, or a later object could get the identity of one.
  std::vector<typename Source::Owned> repeatable_;
  typename Source::template Map<Repeatable> repeatable_by_identity_;
};

}  // namespace ipcrc
