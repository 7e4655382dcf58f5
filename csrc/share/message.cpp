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

// One word, since the ticket of an op has a fixed size.
struct DeliveryWord {
  static constexpr int kExpiryBits = 45;

  int64_t device_index : 16;
  uint64_t marks : 3;
  uint64_t expires : kExpiryBits;
};
static_assert(Delivery::kMostMarks < 7);

uint64_t wall_milliseconds(Duration from_now) {
  using std::chrono::milliseconds;
  const auto now = std::chrono::system_clock::now().time_since_epoch();
  return std::chrono::floor<milliseconds>(now).count() +
         std::chrono::floor<milliseconds>(from_now).count();
}

void write_delivery(Sealer& to, const Delivery& delivery) {
  to.add(delivery.sender).add(delivery.credit);
  to.add(DeliveryWord{delivery.device_index, delivery.marks.size(), delivery.expires});
  for (const PeerMark& mark : delivery.marks) to.add(mark);
}

Delivery read_delivery(Unsealer& from, const BlockId& block) {
  Delivery delivery{block, from.take<Peer>(), from.take<CreditId>(), 0, {}};
  const auto word = from.take<DeliveryWord>();
  delivery.device_index = word.device_index;
  delivery.expires = word.expires;
  const size_t marks = word.marks;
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

uint64_t Delivery::expiry_after(Duration ttl) {
  const uint64_t expires = ttl == Duration::max() ? 0 : wall_milliseconds(ttl);
  return expires >> DeliveryWord::kExpiryBits == 0 ? expires : 0;
}

bool Delivery::has_expired() const {
  return expires != 0 && wall_milliseconds(Duration::zero()) >= expires;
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
