// TicketEncoder, TreeDecoder and receive_ticket(), on objects that stand in for Python's.
#include <doctest/doctest.h>

#include <map>
#include <random>
#include <unordered_map>

#include "ipc/wire/ticket_decoder.h"
#include "ipc/wire/ticket_encoder.h"
#include "process_fixture.h"

using namespace ipcrc;

namespace {

struct FakeStorage {
  StorageRecord record;
  std::unique_ptr<HoldRef> ref = {};
};
using StoragePtr = std::shared_ptr<FakeStorage>;

struct Value {
  Tag tag;
  // A scalar's value, or a tensor's offset.
  uint64_t number = 0;
  std::string bytes = {};
  std::vector<std::shared_ptr<Value>> items = {};
  StoragePtr storage = {};
};
using ValuePtr = std::shared_ptr<Value>;

struct FakeSource {
  using Handle = const ValuePtr&;
  using Owned = ValuePtr;
  using Storage = StoragePtr;
  template <class Mapped>
  using Map = std::unordered_map<const void*, Mapped>;

  static Owned own(Handle value) { return value; }
  static const void* identity(const auto& pointer) { return pointer.get(); }
  static StorageRecord record_of(const Storage& storage) { return storage->record; }
};
using Encoder = TicketEncoder<FakeSource>;

StoragePtr new_storage(int64_t device, uint64_t nbytes) {
  return std::make_shared<FakeStorage>(FakeStorage{{device, nbytes}});
}

ValuePtr new_value(Value value) {
  return std::make_shared<Value>(std::move(value));
}

ValuePtr text(size_t size) {
  return new_value({.tag = Tag::kText, .bytes = std::string(size, 'a' + size % 26)});
}

ValuePtr tensor_on(StoragePtr storage, uint64_t offset = 0) {
  return new_value({.tag = Tag::kTensor, .number = offset, .storage = std::move(storage)});
}

ValuePtr list_of(std::vector<ValuePtr> items) {
  return new_value({.tag = Tag::kList, .items = std::move(items)});
}

ValuePtr nest(ValuePtr value, size_t levels) {
  while (levels-- > 0) value = list_of({value});
  return value;
}

void encode(Encoder& encoder, const ValuePtr& value) {
  if (value->tag == Tag::kInt) return encoder.add_number(Tag::kInt, value->number);
  if (encoder.add_repeat(value)) return;
  if (value->tag == Tag::kText) return encoder.add_bytes(Tag::kText, value, value->bytes);
  if (value->tag == Tag::kTensor) {
    const int64_t one[] = {1};
    const Geometry geometry{one, one, static_cast<int64_t>(value->number), 1};
    return encoder.add_tensor(value, value->storage, 0, 0, geometry);
  }
  encoder.add_container(value->tag, value, value->items.size(), [&] {
    for (const ValuePtr& item : value->items) encode(encoder, item);
  });
}

// For a structure whose storages have no data.
std::string ticket_for(const ValuePtr& root, size_t size_limit = Ticket::kLargest) {
  Encoder encoder(size_limit);
  encode(encoder, root);
  return encoder.finish().ticket.encode();
}

ValuePtr decode(TreeDecoder<ValuePtr>& tree, std::span<const StoragePtr> storages) {
  return tree.next([&](const TreeReader::Item& item) {
    if (item.tag == Tag::kInt) return new_value({item.tag, item.number});
    if (item.tag == Tag::kText) return new_value({item.tag, 0, std::string(item.bytes)});
    if (item.tag == Tag::kTensor)
      return tensor_on(storages[item.tensor.storage], item.geometry.offset);
    const ValuePtr container = new_value({item.tag});
    while (container->items.size() < item.number)
      container->items.push_back(decode(tree, storages));
    return container;
  });
}

struct FakeReceiver {
  using Storage = StoragePtr;

  Node::HoldRefs open_unspent(std::span<const Message> messages) const {
    return process.node.open_unspent(messages, Process::kTimeout);
  }
  Storage storage_on(std::unique_ptr<HoldRef> ref) const {
    return std::make_shared<FakeStorage>(FakeStorage{{0, ref->bytes().size}, std::move(ref)});
  }
  Storage storage_without_data(StorageRecord record) const {
    return new_storage(record.device, record.nbytes);
  }
  ValuePtr build(std::string_view bytes, std::span<const Storage> storages) const {
    if (build_fails) throw std::domain_error("the build failed");
    TreeDecoder<ValuePtr> tree(bytes);
    return decode(tree, storages);
  }
  void spend(std::span<const Message> messages, bool strict) const {
    process.node.spend(messages, strict, Process::kTimeout);
  }

  Process& process;
  bool build_fails = false;
};

// Two structures have the same description if they are equal, and share the same parts.
class Description {
 public:
  explicit Description(const ValuePtr& root) { add(*root); }

  std::string text;

 private:
  void add(const Value& value) {
    const bool keeps_identity =
        value.tag != Tag::kInt && (value.tag != Tag::kText || value.bytes.size() >= kLongBytes);
    if (keeps_identity && !add_identity(&value)) return;
    text += std::to_string(static_cast<int>(value.tag)) + "(" + std::to_string(value.number);
    text += value.bytes;
    if (value.storage && add_identity(value.storage.get())) {
      text += std::to_string(value.storage->record.nbytes);
    }
    for (const ValuePtr& item : value.items) add(*item);
    text += ")";
  }

  // Returns whether the object is new.
  bool add_identity(const void* object) {
    const auto [entry, is_new] = numbers_.emplace(object, numbers_.size());
    text += "#" + std::to_string(entry->second) + " ";
    return is_new;
  }

  std::map<const void*, size_t> numbers_;
};

// Each container picks among all earlier values, so many are in several places.
ValuePtr random_structure(unsigned seed) {
  std::mt19937_64 random(seed);
  std::vector<StoragePtr> storages;
  while (storages.size() < 4)
    storages.push_back(new_storage(StorageRecord::kMeta, 8 + random() % 8));
  std::vector<ValuePtr> values{text(0)};
  const auto container = [&](size_t count) {
    const ValuePtr value = new_value({random() % 2 ? Tag::kList : Tag::kTuple});
    while (count-- > 0) value->items.push_back(values[random() % values.size()]);
    return value;
  };
  while (values.size() < 40) {
    const ValuePtr choices[] = {
        new_value({Tag::kInt, random()}), text(kLongBytes - 2 + random() % 4),
        tensor_on(storages[random() % 4], random() % 8), container(random() % 5)};
    values.push_back(choices[random() % std::size(choices)]);
  }
  return container(20);
}

}  // namespace

TEST_CASE("a random structure comes back equal, with the same parts shared") {
  Process process;
  for (unsigned seed = 0; seed < 100; ++seed) {
    CAPTURE(seed);
    const ValuePtr sent = random_structure(seed);
    const std::string bytes = ticket_for(sent);
    const ValuePtr received = receive_ticket(Ticket::decode(bytes), FakeReceiver{process});
    REQUIRE(Description(received).text == Description(sent).text);
    REQUIRE(ticket_for(received) == bytes);
  }
}

TEST_CASE("a structure with 2^60 paths makes a small ticket") {
  ValuePtr value = text(1);
  for (int level = 0; level < 60; ++level) value = list_of({value, value});
  CHECK(ticket_for(value).size() < 2048);
}

TEST_CASE("a new object is not taken for an earlier one that the caller has dropped") {
  Encoder encoder;
  const std::weak_ptr<Value> dropped = [&] {
    const ValuePtr value = text(kLongBytes);
    encode(encoder, value);
    return value;
  }();
  CHECK_FALSE(dropped.expired());
  CHECK_FALSE(encoder.add_repeat(text(kLongBytes)));
}

TEST_CASE("the encoder takes exactly the depths that the decoder does, through repeats too") {
  const auto too_deep = doctest::Contains("levels of nesting");
  CHECK_NOTHROW(Ticket::decode(ticket_for(nest(text(1), Ticket::kDeepest))));
  CHECK_THROWS_WITH(ticket_for(nest(text(1), Ticket::kDeepest + 1)), too_deep);

  // The deep part is not the last item of `deep`, and `flat` comes after it.
  const ValuePtr deep = list_of({nest(text(1), 49), list_of({})}), flat = list_of({});
  const auto again_under = [&](size_t deep_levels, size_t flat_levels) {
    return ticket_for(list_of({deep, flat, nest(deep, deep_levels), nest(flat, flat_levels)}));
  };
  CHECK_NOTHROW(Ticket::decode(again_under(Ticket::kDeepest - 51, Ticket::kDeepest - 2)));
  CHECK_THROWS_WITH(again_under(Ticket::kDeepest - 50, 0), too_deep);
  CHECK_THROWS_WITH(again_under(0, Ticket::kDeepest - 1), too_deep);

  const ValuePtr cycle = list_of({});
  cycle->items.push_back(cycle);
  CHECK_THROWS_WITH(ticket_for(cycle), too_deep);
  cycle->items.clear();
}

TEST_CASE("the size limit counts the tree, and a message for each storage") {
  constexpr size_t kLimit = 4096;
  const auto too_large = doctest::Contains("Share it in parts");
  CHECK(ticket_for(text(kLimit - 100), kLimit).size() <= kLimit);
  CHECK_THROWS_WITH(ticket_for(text(kLimit), kLimit), too_large);

  const StoragePtr common = new_storage(StorageRecord::kMeta, 8);
  std::vector<ValuePtr> views, separate;
  while (views.size() < 20) {
    views.push_back(tensor_on(common));
    separate.push_back(tensor_on(new_storage(StorageRecord::kMeta, 8)));
  }
  CHECK_NOTHROW(ticket_for(list_of(views), kLimit));
  CHECK_THROWS_WITH(ticket_for(list_of(separate), kLimit), too_large);
}

TEST_CASE("only storages with data are sent, and a receive spends them only if it succeeds") {
  Process owner, holder;
  const StoragePtr first = new_storage(0, 8), second = new_storage(0, 8);
  const StoragePtr meta = new_storage(StorageRecord::kMeta, 16);
  Encoder encoder;
  encode(encoder,
         list_of({tensor_on(first), tensor_on(meta), tensor_on(second), tensor_on(first)}));
  Encoder::Draft draft = encoder.finish();
  REQUIRE((draft.to_send == std::vector{first, second}));
  draft.ticket.messages = {owner.send(owner.make(1)), owner.send(owner.make(2))};
  const std::string bytes = draft.ticket.encode();

  CHECK_THROWS_AS(receive_ticket(Ticket::decode(bytes), FakeReceiver{holder, /*build_fails=*/true}),
                  std::domain_error);
  CHECK(owner.node.unopened() == 2);

  const ValuePtr received = receive_ticket(Ticket::decode(bytes), FakeReceiver{holder});
  CHECK(owner.node.unopened() == 0);
  CHECK(word_in(received->items.at(0)->storage->ref) == 1);
  CHECK(received->items.at(1)->storage->record.nbytes == 16);
  CHECK(word_in(received->items.at(2)->storage->ref) == 2);
  CHECK(received->items.at(3)->storage.get() == received->items.at(0)->storage.get());
}
