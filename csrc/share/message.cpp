#include "share/message.h"

#include <sys/random.h>
#include <unistd.h>

#include "driver/words.h"
#include "share/envelope.h"
#include "share/ledger.h"

namespace ipcrc {
namespace {

constexpr char kHandleKind = 'H';
constexpr char kDeliveryKind = 'D';

void require_in_range(bool condition) {
  if (!condition) throw bad_message("has a value that is out of range");
}

}  // namespace

Peer Peer::random() {
  uint64_t words[2];
  checked(::getentropy(words, sizeof(words)), "get random bytes");
  return {words[0], words[1], ::getpid()};
}

std::string Delivery::encode() const {
  Sealer sealer(kDeliveryKind);
  sealer.add(block).add(sender).add(credit).add(device_index);
  for (const PeerMark& mark : marks) sealer.add(mark);
  return sealer.seal();
}

Delivery Delivery::decode(std::string_view bytes) {
  Unsealer from(bytes, kDeliveryKind);
  Delivery delivery{
      from.take<BlockId>(), from.take<Peer>(), from.take<CreditId>(), from.take<int64_t>(), {}};
  require_in_range(delivery.block.slot < kMostSlots);
  while (!from.done()) {
    delivery.marks.push_back(from.take<PeerMark>());
    require_in_range(delivery.marks.size() <= kMostMarks &&
                     delivery.marks.back().counter < Words::kCount);
  }
  return delivery;
}

std::string Message::encode_handle() const {
  return Sealer(kHandleKind).add(block).add(storage).seal();
}

Message Message::decode(std::string_view handle, std::string_view delivery) {
  Unsealer from(handle, kHandleKind);
  Message message{from.take<BlockRef>(), from.take<Range>(), Delivery::decode(delivery)};
  const BlockRef& block = message.block;
  require_in_range(from.done() && Range{0, size_t{1} << 48}.contains(block.arena) &&
                   block.arena.contains(block.range) && block.range.contains(message.storage) &&
                   message.storage.size > 0);
  if (block.id != message.delivery.block) throw bad_message("mixes parts of two messages");
  return message;
}

}  // namespace ipcrc
