// Peers that are silent, that never read, or whose messages and packets lie.
#include <doctest/doctest.h>

#include <sys/mman.h>
#include <unistd.h>

#include "ipc/transport/connection.h"
#include "ipc/transport/identity.h"
#include "ipc/transport/survey.h"
#include "process_fixture.h"

using namespace ipcrc;
using Kind = ShareError::Kind;

namespace {

struct Served {
  PacketSocket connect() const { return Rendezvous("").connect(message.block.id.owner); }

  Packet with_proof(Packet packet) const {
    packet.files.push_back(make_proof(message.block.id.owner));
    return packet;
  }

  static Packet next_packet(const PacketSocket& socket) {
    std::optional<Packet> packet;
    REQUIRE(eventually([&] { return (packet = socket.receive()).has_value(); }));
    return std::move(*packet);
  }

  Process owner, holder;
  const Address block = owner.make(7, 512);
  const Message message = owner.send(block);
};

}  // namespace

TEST_CASE_FIXTURE(Served, "silent clients hold nobody up, and the oldest are turned away") {
  std::vector<PacketSocket> silent;
  while (silent.size() < 140) silent.push_back(connect());
  CHECK(word_in(holder.open(message)) == 7);
  CHECK(error_of([&] { next_packet(silent.front()).as<Welcome>(); }) == Kind::kTimeout);
  CHECK_FALSE(silent.back().hung_up());
}

TEST_CASE_FIXTURE(Served, "a client that asks and never reads holds nobody up") {
  const PacketSocket deaf = connect();
  CHECK(eventually([&] { return deaf.send(Packet(Survey{})) == Socket::Sent::kFull; }));
  CHECK(word_in(holder.open(message)) == 7);
}

TEST_CASE_FIXTURE(Served, "a damaged, cut or oversized packet is refused, and the next is served") {
  const PacketSocket client = connect();
  const std::string good = Packet(Survey{}).bytes();
  for (const std::string& bad : {good.substr(0, 20), good + "x", std::string("GET /"),
                                 good + std::string(Packet::kLargest, 0)}) {
    REQUIRE(::send(client.fd(), bad.data(), bad.size(), 0) > 0);
    CHECK(error_of([&] { next_packet(client).as<Report>(); }) == Kind::kBadMessage);
  }
  client.send(with_proof(Packet(Survey{})));
  CHECK(next_packet(client).as<Report>().rows[0].bytes == 512);
}

TEST_CASE_FIXTURE(Served, "a client gets nothing without a proof that was made for this server") {
  const PacketSocket client = connect();
  Packet hello(Hello{Peer::random()});
  SUBCASE("none") {}
  SUBCASE("one for another server") {
    hello.files.push_back(make_proof(Peer::random()));
  }
  SUBCASE("another file of this user's") {
    hello.files.push_back(create_memory_file("test", 4096));
  }
  client.send(hello);
  const Packet answer = next_packet(client);
  CHECK(answer.type() == PacketType::kRefusal);
  CHECK(answer.files.empty());
}

TEST_CASE("a question to a stopped process leaves no descriptor in flight") {
  const Rendezvous rendezvous("");
  const Peer stopped = Peer::random();
  const std::vector<Socket> listeners = rendezvous.listen(stopped.name, false);
  CHECK(error_of([&] { revoke_in(rendezvous, stopped, {}, {}); }) == Kind::kTimeout);
  const PacketSocket unread = listeners[0].accept();
  CHECK(unread.receive().value().files.empty());
  CHECK_FALSE(unread.receive());
}

TEST_CASE("notices that found a socket full arrive later, merged") {
  const std::string address = '\0' + Peer::format_name(Peer::random().name);
  const Socket listener = Socket::listen(address);
  int error = 0;
  const PacketSocket client = Socket::connect(address, error), server = listener.accept();
  while (client.send(Packet(Survey{})) == Socket::Sent::kYes) {
  }
  Notices notices;
  for (int i = 0; i < 1000; ++i) {
    notices.add(Doorbell{});
    notices.add(Forgot{});
    notices.add(SpentOrphan{{}, {5, 1}});
    notices.add(SpentOrphan{{}, {6, Spend::kAll}});
    notices.send(client);
  }
  while (server.receive()) {
  }
  notices.send(client);
  CHECK(notices.empty());
  CHECK(server.receive().value().type() == PacketType::kDoorbell);
  CHECK(server.receive().value().as<Forgot>().count == 1000);
  CHECK(server.receive().value().as<SpentOrphan>().spend.reads == 1000);
  CHECK(server.receive().value().as<SpentOrphan>().spend.reads == Spend::kAll);
  CHECK_FALSE(server.receive());
}

TEST_CASE_FIXTURE(Served, "nonsense in a holder's table frees nothing, and harms nobody") {
  const PacketSocket client = connect();
  client.send(with_proof(Packet(Hello{Peer::random()})));
  Packet welcome = next_packet(client);
  PeerRecords records(message.block.id.owner, welcome, 0);
  Heap::free(block);
  CHECK(records.table.releases().push(UINT32_MAX));
  CHECK(records.table.releases().push(message.block.id.slot));
  CHECK(records.table.forwards().push({1, 0, INT64_MIN, UINT32_MAX, UINT32_MAX}));
  CHECK(records.table.spends().push({2, UINT64_MAX}));
  CHECK(owner.allocated_after_collect() == 512);
  CHECK(word_in(holder.open(message)) == 7);
  CHECK(owner.allocated_after_collect() == 0);
}

TEST_CASE_FIXTURE(Served, "a message that lies about where its block is opens nowhere") {
  Message moved = message;
  moved.block.range.start += 512;
  moved.storage.start += 512;
  CHECK(error_of([&] { owner.open(moved); }) == Kind::kBadMessage);
  CHECK(error_of([&] { holder.open(moved); }) == Kind::kBadMessage);
  CHECK(word_in(holder.open(message)) == 7);

  Message elsewhere = message;
  elsewhere.block.device = holder.other_gpu.uuid();
  CHECK(error_of([&] { holder.open(elsewhere); }) == Kind::kBadMessage);
}

TEST_CASE("a peer's memory file is refused if it could be cut short") {
  const Descriptor unsealed(::memfd_create("test", MFD_CLOEXEC));
  REQUIRE(::ftruncate(unsealed.get(), 4096) == 0);
  CHECK_THROWS(SharedMemory(unsealed, 4096));
}
