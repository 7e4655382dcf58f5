// The life of a shared block, and the mapping cache.
#include <doctest/doctest.h>

#include <unistd.h>

#include "ipc/holder/imports.h"
#include "process_fixture.h"

using namespace ipcrc;
using Kind = ShareError::Kind;

namespace {

struct Three {
  Process owner, holder, third;
};

}  // namespace

TEST_CASE_FIXTURE(Three, "a block comes back by itself, once opened and dropped everywhere") {
  const Address block = owner.make(7);
  const Message message = owner.send(block);
  Heap::free(block);
  CHECK(owner.allocated_after_collect() == 2 * kMiB);
  auto ref = holder.open(message);
  CHECK(word_in(ref) == 7);
  CHECK(owner.allocated_after_collect() == 2 * kMiB);
  // Long enough for the owner to stop polling, so that only a Doorbell can wake it.
  CHECK(never([&] { return owner.allocated() == 0; }));
  ref.reset();
  CHECK(eventually([&] { return owner.allocated() == 0; }));
}

TEST_CASE_FIXTURE(Three, "a message for a retired block does not open the slot's next block") {
  const Address first = owner.make(1);
  const Message stale = owner.send(first);
  holder.open(stale);
  Heap::free(first);
  REQUIRE(owner.make(2) == first);
  const Message fresh = owner.send(first);
  REQUIRE(fresh.block.id.slot == stale.block.id.slot);

  CHECK(error_of([&] { holder.open(stale); }) == Kind::kStaleMessage);
  auto ref = holder.open(fresh);
  CHECK(error_of([&] { holder.open(stale); }) == Kind::kStaleMessage);
  Heap::free(first);
  CHECK_MESSAGE(owner.allocated_after_collect() == 2 * kMiB, "a failed open unmarked a live hold");
  ref.reset();
  CHECK(owner.allocated_after_collect() == 0);
}

TEST_CASE_FIXTURE(Three, "opening a message again spends no other message's read") {
  const Address block = owner.make(7);
  const Message first = owner.send(block), second = owner.send(block);
  Heap::free(block);
  for (int i = 0; i < 3; ++i) holder.open(first);
  CHECK(owner.allocated_after_collect() == 2 * kMiB);
  CHECK(word_in(third.open(second)) == 7);
  CHECK(owner.allocated_after_collect() == 0);
}

TEST_CASE_FIXTURE(Three, "a forwarded message keeps the block when nobody has it") {
  const Address block = owner.make(7);
  auto ref = holder.open(owner.send(block));
  Heap::free(block);
  const Message forwarded = holder.send(ref->bytes().start);
  ref.reset();
  CHECK(owner.allocated_after_collect() == 2 * kMiB);
  CHECK(holder.node.unopened() == 1);
  CHECK(word_in(third.open(forwarded)) == 7);
  CHECK(owner.allocated_after_collect() == 0);
  CHECK(holder.node.unopened() == 0);
}

TEST_CASE_FIXTURE(Three, "a block of more extents than a packet holds is in one piece") {
  std::vector<Address> pieces;
  for (int i = 0; i < 50; ++i) pieces.push_back(owner.make(0));
  const auto early = holder.open(owner.send(owner.make(1)));
  for (const Address piece : pieces) Heap::free(piece);
  const Address block = owner.make(0, 100 * kMiB);
  REQUIRE(Heap::export_extents({block, 100 * kMiB}).size() > kExtentsInAPacket);
  for (size_t i = 0; i < 100; ++i) word_at(block + i * kMiB) = i;
  const auto ref = holder.open(owner.send(block, 1, {}, 100 * kMiB));
  for (size_t i = 0; i < 100; ++i) REQUIRE(word_at(ref->bytes().start + i * kMiB) == i);
}

TEST_CASE_FIXTURE(Three, "a cached mapping opens without the owner's help") {
  const Address first = owner.make(1, 512), second = owner.make(2, 512);
  holder.open(owner.send(first));
  owner.node.stop_serving();
  CHECK(word_in(holder.open(owner.send(second))) == 2);
}

TEST_CASE_FIXTURE(Three, "a holder has unmapped an extent by the time its owner has released it") {
  const Address block = owner.make(1);
  holder.open(owner.send(block));
  Heap::free(block);
  CHECK(holder.imported() == 2 * kMiB);
  empty_cache(owner.runtime);
  CHECK(holder.gpu.mapped_bytes() == 0);
  CHECK(holder.gpu.reservations() == 0);
}

TEST_CASE_FIXTURE(Three,
                  "a mapping that is out of date is replaced, even before its Forget comes") {
  const Address first = owner.make(1);
  holder.open(owner.send(first));
  ImportCache cache;
  const Message before = owner.send(first);
  const auto add = [&](const Message& message) {
    const auto extent = Heap::export_extents(message.block.range).at(0);
    return cache.add(third.gpu, message.block.arena, {extent->id(), extent->range()},
                     extent->backing()->export_file());
  };
  add(before);
  CHECK(ImportCache::covers(cache.cached(before.block.range), before.block));
  owner.node.revoke_older_than({});
  Heap::free(first);
  empty_cache(owner.runtime);

  REQUIRE(owner.make(2) == first);
  const Message after = owner.send(first);
  CHECK_FALSE(ImportCache::covers(cache.cached(after.block.range), after.block));
  CHECK(word_at(add(after)->to_local(first)) == 2);
}

TEST_CASE_FIXTURE(Three, "an open that fails in the driver spends nothing and holds nothing") {
  const Address small = owner.make(1, 512), large = owner.make(2);
  const Message messages[] = {owner.send(small), owner.send(large)};
  SUBCASE("export") {
    owner.gpu.fail(TestDriver::Call::kExport, 1);
  }
  SUBCASE("import") {
    holder.gpu.fail(TestDriver::Call::kImport, 1);
  }
  SUBCASE("map") {
    holder.gpu.fail(TestDriver::Call::kMap, 1);
  }
  SUBCASE("grant") {
    holder.gpu.fail(TestDriver::Call::kGrant, 1);
  }
  SUBCASE("reserve") {
    holder.gpu.fail(TestDriver::Call::kReserve, 1);
  }
  CHECK_THROWS(holder.node.open(messages, Process::kTimeout));
  for (const SharedBlock& block : owner.node.owner().shared_blocks()) {
    CHECK(block.unopened == 1);
    CHECK(block.pids.empty());
  }
  CHECK(word_in(holder.node.open(messages, Process::kTimeout).at(1)) == 2);
}

TEST_CASE_FIXTURE(Three, "an owner that does not answer is a timeout, and the message keeps") {
  const Message message = owner.send(owner.make(1));
  owner.node.stop_serving();
  CHECK(error_of([&] { holder.node.open({&message, 1}, std::chrono::milliseconds(20)); }) ==
        Kind::kTimeout);
  CHECK(owner.node.unopened() == 1);
}

TEST_CASE_FIXTURE(Three, "a message opens on its own GPU unless another is asked for") {
  Message message = owner.send(owner.make(1));
  SUBCASE("the sender numbers it differently") {
    message.delivery.device_index = 1;
    CHECK(&holder.open(message, 1)->driver() == &holder.gpu);
  }
  SUBCASE("the index was rewritten") {
    const auto earlier = holder.open(owner.send(owner.make(2)));
    const auto ref = holder.open(message, 1);
    CHECK(&ref->driver() == &holder.other_gpu);
    CHECK(holder.other_gpu.can_access(ref->bytes().start));
    CHECK(holder.other_gpu.can_access(earlier->bytes().start));
  }
  SUBCASE("the GPU asked for can't reach it") {
    holder.other_gpu.has_peer_access = false;
    CHECK_THROWS_WITH(holder.open(message, 1), doctest::Contains("GPU 1 has no peer access"));
  }
  SUBCASE("the receiver can't see it") {
    message.block.device = Uuid{0xab};
    CHECK_THROWS_WITH(holder.open(message), doctest::Contains("GPU-ab000000-0000-0000-0000-0000"));
  }
}

TEST_CASE("a block outlives its owner, is sent on, and is unmapped when the last holder drops it") {
  Process holder, third;
  auto owner = std::make_unique<Process>();
  auto ref = holder.open(owner->send(owner->make(7)));
  holder.open(owner->send(owner->make(8)));
  const Message unopened = owner->send(owner->make(9));
  owner.reset();
  CHECK(eventually([&] { return holder.imported() == 2 * kMiB; }));
  CHECK(error_of([&] { third.open(unopened); }) == Kind::kPeerGone);

  const Message forwarded = holder.send(ref->bytes().start);
  ref.reset();
  ref = third.open(forwarded);
  CHECK(word_in(ref) == 7);
  CHECK(eventually([&] { return holder.imported() == 0; }));
  ref.reset();
  CHECK(third.imported() == 0);
}

TEST_CASE_FIXTURE(Three, "a resend orders only the GPU that the cached storage is for") {
  const Address block = owner.make(7);
  const auto first = holder.open(owner.send(block));
  const auto cached = holder.open(owner.send(block), 1);
  cached->note_cached();
  owner.gpu.launch(kMain);
  holder.node.open_again(owner.send(block).delivery, Process::kTimeout);
  CHECK(holder.gpu.queued_commands(kMain) == 0);
  CHECK(never([&] { return holder.other_gpu.run(kMain); }));
  owner.gpu.run(kMain);
  CHECK(eventually([&] { return holder.other_gpu.run(kMain); }));
}

TEST_CASE_FIXTURE(Three, "running out names who keeps memory in limbo") {
  owner.heap().supply().set_fraction(1.0 / 1024);
  const Address held = owner.make(1, 32 * kMiB), unopened = owner.make(2, 16 * kMiB);
  const auto ref = holder.open(owner.send(held));
  owner.send(unopened);
  Heap::free(held);
  Heap::free(unopened);
  const std::string expected = "48 MiB was dropped here and is still shared; process " +
                               std::to_string(::getpid()) +
                               " holds 32 MiB; unopened messages hold 16 MiB, which";
  CHECK_THROWS_WITH_AS(owner.make(3, 32 * kMiB), doctest::Contains(expected.c_str()), OutOfMemory);
}
