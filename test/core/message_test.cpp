#include "ipc/wire/message.h"

#include <doctest/doctest.h>

#include "ipc/wire/envelope.h"
#include "ipc/wire/ledger.h"

using namespace ipcrc;

namespace {

Message example() {
  const Peer owner{1, 2, 3};
  const BlockId id{owner, 4, 5};
  return {{id, Uuid{6}, {kGiB, kGiB}, {kGiB + 512, 4096}, {7}},
          {kGiB + 1024, 100},
          {id, owner, 8, 0, {{owner, 9, 10}}, 11}};
}

bool is_refused(const std::string& handle, const std::string& delivery) {
  try {
    Message::decode(handle, delivery);
    return false;
  } catch (const ShareError& error) {
    return error.kind() == ShareError::Kind::kBadMessage;
  }
}

bool is_refused(const Message& message) {
  return is_refused(message.encode_handle(), message.delivery.encode());
}

}  // namespace

TEST_CASE("a message decodes to what was encoded") {
  const Message sent = example();
  const Message got = Message::decode(sent.encode_handle(), sent.delivery.encode());
  CHECK(got.encode_handle() == sent.encode_handle());
  CHECK(got.delivery.encode() == sent.delivery.encode());
  CHECK(got.storage == sent.storage);
  CHECK(got.delivery.expires == 11);
  CHECK(got.delivery.fences.at(0).value == 10);
}

TEST_CASE("any flipped bit, cut or addition is refused") {
  const std::string parts[] = {example().encode_handle(), example().delivery.encode()};
  for (int which = 0; which < 2; ++which) {
    const auto refused_with = [&](const std::string& changed) {
      return which == 0 ? is_refused(changed, parts[1]) : is_refused(parts[0], changed);
    };
    for (size_t bit = 0; bit < parts[which].size() * 8; ++bit) {
      std::string changed = parts[which];
      changed[bit / 8] ^= static_cast<char>(1 << bit % 8);
      REQUIRE(refused_with(changed));
      REQUIRE(refused_with(parts[which].substr(0, bit / 8)));
    }
    CHECK(refused_with(parts[which] + '\0'));
    CHECK(refused_with(parts[1 - which]));
  }
}

TEST_CASE("a message with a right checksum and a wild value is refused") {
  Message message = example();
  REQUIRE_FALSE(is_refused(message));
  SUBCASE("slot") {
    message.block.id.slot = message.delivery.block.slot = kMostSlots;
  }
  SUBCASE("counter") {
    message.delivery.fences[0].counter = MappedCounters::kCount;
  }
  SUBCASE("fences") {
    message.delivery.fences.resize(Delivery::kMostFences + 1);
  }
  SUBCASE("storage past its block") {
    message.storage.size = 4096;
  }
  SUBCASE("size that wraps around") {
    message.block.range.size = SIZE_MAX;
  }
  SUBCASE("delivery of another block") {
    ++message.delivery.block.generation;
  }
  CHECK(is_refused(message));
}

TEST_CASE("a handle is one that stock PyTorch refuses") {
  const std::string handle = example().encode_handle();
  // 64 bytes would pass for a bare cudaIpcMemHandle_t. Otherwise the first byte is a version.
  CHECK(handle.size() != 64);
  CHECK(handle[0] > 100);
  CHECK(handle[1] != 'c');
}
