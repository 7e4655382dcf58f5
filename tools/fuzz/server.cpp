// A registered peer sends a packet and writes into its table. The owner's live block stays intact.
#include <poll.h>

#include "fuzzing.h"
#include "ipc/transport/connection.h"
#include "ipc/transport/identity.h"
#include "process_fixture.h"

using namespace ipcrc;

namespace {

struct Client {
  Client() {
    Packet hello(Hello{Peer::random()});
    hello.files.push_back(make_proof(message.block.id.owner));
    socket.send(hello);
    Packet welcome = next_packet();
    records.emplace(message.block.id.owner, welcome, 0);
  }

  Packet next_packet() const {
    pollfd readable{socket.fd(), POLLIN, 0};
    require(::poll(&readable, 1, 10'000) == 1);
    return socket.receive().value();
  }

  Process owner;
  const Address block = owner.make(7);
  const Message message = owner.send(block);
  const PacketSocket socket = Rendezvous("").connect(message.block.id.owner);
  std::optional<PeerRecords> records;
};

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  static Client& client = *new Client;
  // The input is a set of changes to a good request, or hardly any would name the block.
  const Fetch good{client.message.block, 0, 1, 0, client.block, {}};
  std::string body(EnvelopeReader(Packet(good, 1).bytes(), 'P').rest());
  body.resize(size);
  for (size_t i = 0; i < size; ++i) body[i] ^= data[i];
  const std::string packet = sealed('P', body);
  require(::send(client.socket.fd(), packet.data(), packet.size(), 0) > 0);

  allow_refusal([&] {
    Reader entries({data, size});
    HolderTable& table = client.records->table;
    std::ignore = table.releases().push(entries.take<Slot>());
    std::ignore = table.forwards().push(entries.take<Forward>());
    std::ignore = table.spends().push(entries.take<Spend>());
  });

  // The answer to this comes after any to that, and shows that the owner still serves.
  constexpr uint64_t kLast = UINT64_MAX;
  client.socket.send(Packet(Inquire{client.message.block.id, {}, 0}, kLast));
  Packet answer = client.next_packet();
  while (answer.type() != PacketType::kReferences || answer.request() != kLast)
    answer = client.next_packet();
  require(client.owner.allocated() == 2 * kMiB && word_at(client.block) == 7);
  client.owner.node.revoke_older_than({});
  return 0;
}
