// A message is refused, or is in range and encodes to the same bytes.
#include "ipc/wire/message.h"

#include "fuzzing.h"

using namespace ipcrc;

extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  const std::string_view input(data, size);
  allow_refusal([&] { Message::decode(input, input); });

  const size_t cut = std::min(size, sizeof(BlockRef) + sizeof(Range));
  const std::string handle = sealed('H', input.substr(0, cut));
  // Both parts start with the block's id.
  const std::string delivery =
      sealed('D', std::string(input.substr(0, sizeof(BlockId))).append(input.substr(cut)));
  allow_refusal([&] { require(Delivery::decode(delivery).encode() == delivery); });
  allow_refusal([&] {
    const Message message = Message::decode(handle, delivery);
    require(message.block.arena.contains(message.storage) && message.encode_handle() == handle);
  });
  return 0;
}
