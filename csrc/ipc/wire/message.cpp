#include "ipc/wire/message.h"

#include <sys/random.h>
#include <unistd.h>

#include <cinttypes>
#include <cstdio>

#include "driver/mapped_counters.h"

namespace ipcrc {
namespace {

constexpr char kHandleKind = 'H';
constexpr char kDeliveryKind = 'D';

// Packed into 64 bits, since the ticket that a custom op returns has a fixed size.
struct DeliveryWord {
  static constexpr int kExpiryBits = 45;

  int64_t device_index : 16;
  uint64_t fences : 3;
  uint64_t expires : kExpiryBits;
};
static_assert(Delivery::kMostFences < 7);

uint64_t wall_milliseconds(Duration from_now) {
  using std::chrono::milliseconds;
  const auto now = std::chrono::system_clock::now().time_since_epoch();
  return std::chrono::floor<milliseconds>(now).count() +
         std::chrono::floor<milliseconds>(from_now).count();
}

void write_delivery(EnvelopeWriter& to, const Delivery& delivery) {
  to.add(delivery.sender).add(delivery.credit);
  to.add(DeliveryWord{delivery.device_index, delivery.fences.size(), delivery.expires});
  for (const PeerFence& fence : delivery.fences) to.add(fence);
}

Delivery read_delivery(EnvelopeReader& from, const BlockId& block) {
  Delivery delivery{block, from.take<Peer>(), from.take<CreditId>(), 0, {}};
  const auto word = from.take<DeliveryWord>();
  delivery.device_index = word.device_index;
  delivery.expires = word.expires;
  const size_t fences = word.fences;
  require_in_range(block.slot < kMostSlots && fences <= Delivery::kMostFences);
  while (delivery.fences.size() < fences) {
    require_in_range(delivery.fences.emplace_back(from.take<PeerFence>()).counter <
                     MappedCounters::kCount);
  }
  return delivery;
}

Message read_handle(EnvelopeReader& from) {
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

bool Delivery::is_past(uint64_t expiry) {
  return expiry != 0 && wall_milliseconds(Duration::zero()) >= expiry;
}

std::string Delivery::encode() const {
  EnvelopeWriter writer(kDeliveryKind);
  write_delivery(writer.add(block), *this);
  return writer.seal();
}

Delivery Delivery::decode(std::string_view bytes) {
  EnvelopeReader from(bytes, kDeliveryKind);
  Delivery delivery = read_delivery(from, from.take<BlockId>());
  require_in_range(from.done());
  return delivery;
}

std::string Message::encode_handle() const {
  return EnvelopeWriter(kHandleKind).add(block).add(storage).seal();
}

Message Message::decode(std::string_view handle, std::string_view delivery) {
  EnvelopeReader from(handle, kHandleKind);
  Message message = read_handle(from);
  require_in_range(from.done());
  message.delivery = Delivery::decode(delivery);
  if (message.block.id != message.delivery.block) throw bad_message("mixes parts of two messages");
  return message;
}

void Message::write(EnvelopeWriter& to) const {
  write_delivery(to.add(block).add(storage), delivery);
}

Message Message::read(EnvelopeReader& from) {
  Message message = read_handle(from);
  message.delivery = read_delivery(from, message.block.id);
  return message;
}

}  // namespace ipcrc
