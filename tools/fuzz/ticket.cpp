// A ticket is refused, or encodes to the same bytes, and has no tensor that leaves its storage.
#include "ipc/wire/ticket.h"

#include "fuzzing.h"

using namespace ipcrc;

namespace {

// By other arithmetic than the parser's.
bool stays_inside(const Geometry& geometry, size_t nbytes) {
  unsigned __int128 last = geometry.offset;
  for (size_t i = 0; i < geometry.sizes.size(); ++i) {
    if (geometry.sizes[i] == 0) return true;
    last += static_cast<unsigned __int128>(geometry.sizes[i] - 1) * geometry.strides[i];
  }
  return (last + 1) * geometry.element_size <= nbytes;
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  allow_refusal([&] { Ticket::decode({data, size}); });
  const std::string bytes = sealed('T', {data, size});
  allow_refusal([&] {
    const Ticket ticket = Ticket::decode(bytes);
    require(ticket.encode() == bytes);
    for (TreeReader tree(ticket.tree); !tree.rest().empty();) {
      const TreeReader::Item item = tree.next();
      if (item.tag != Tag::kTensor) continue;
      require(stays_inside(item.geometry, ticket.storages.at(item.tensor.storage).nbytes));
    }
  });
  return 0;
}
