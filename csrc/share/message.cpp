#include "share/message.h"

#include <sys/random.h>
#include <unistd.h>

#include <cinttypes>
#include <cstdio>

#include "driver/words.h"
#include "share/ledger.h"

namespace ipcrc {
namespace {

constexpr char kHandleKind = 'H';
constexpr char kDeliveryKind = 'D';

void write_delivery(Sealer& to, const Delivery& delivery) {
  to.add(delivery.sender).add(delivery.credit).add(delivery.device_index);
  to.add(static_cast<uint32_t>(delivery.marks.size()));
  for (const PeerMark& mark : delivery.marks) to.add(mark);
}

Delivery read_delivery(Unsealer& from, const BlockId& block) {
  Delivery delivery{block, from.take<Peer>(), from.take<CreditId>(), from.take<int32_t>(), {}};
  const auto marks = from.take<uint32_t>();
  require_in_range(block.slot < kMostSlots && marks <= Delivery::kMostMarks);
  while (delivery.marks.size() < marks) {
    require_in_range(delivery.marks.emplace_back(from.take<PeerMark>()).counter < Words::kCount);
  }
  return delivery;
}

Message read_handle(Unsealer& from) {
  Message message{from.take<BlockRef>(), from.take<Range>(), {}};
  const BlockRef& block = message.block;
  require_in_range(Range{kGiB, size_t{1} << 48}.contains(block.arena) &&
                   block.arena.contains(block.range) && block.range.contains(message.storage) &&
                   message.storage.size > 0);
  return message;
}

}  // namespace

Peer Peer::random() {
  uint64_t words[2];
  checked(::getentropy(words, sizeof(words)), "get random bytes");
  return {words[0], words[1], ::getpid()};
}

std::string Peer::format_name(uint64_t name) {
  char digits[17];
  std::snprintf(digits, sizeof(digits), "%016" PRIx64, name);
  return digits;
}

std::string Delivery::encode() const {
  Sealer sealer(kDeliveryKind);
  write_delivery(sealer.add(block), *this);
  return sealer.seal();
}

Delivery Delivery::decode(std::string_view bytes) {
  Unsealer from(bytes, kDeliveryKind);
  Delivery delivery = read_delivery(from, from.take<BlockId>());
  require_in_range(from.done());
  return delivery;
}

std::string Message::encode_handle() const {
  return Sealer(kHandleKind).add(block).add(storage).seal();
}

Message Message::decode(std::string_view handle, std::string_view delivery) {
  Unsealer from(handle, kHandleKind);
  Message message = read_handle(from);
  require_in_range(from.done());
  message.delivery = Delivery::decode(delivery);
  if (message.block.id != message.delivery.block) throw bad_message("mixes parts of two messages");
  return message;
}

void Message::write(Sealer& to) const {
  write_delivery(to.add(block).add(storage), delivery);
}

Message Message::read(Unsealer& from) {
  Message message = read_handle(from);
  message.delivery = read_delivery(from, message.block.id);
  return message;
}

}  // namespace ipcrc
