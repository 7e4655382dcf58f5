// Sharing, while the streams on both sides lag.
#include <doctest/doctest.h>

#include "ipc/holder/gates.h"
#include "process_fixture.h"

using namespace ipcrc;

namespace {

struct Lagging {
  // The owner's stream has yet to write 7 into it.
  Message send_unwritten() {
    owner.gpu.launch(owner.stream, [this] { word_at(block) = 7; });
    return owner.send(block);
  }

  Process owner, holder, third;
  const Address block = owner.make(0);
};

bool runs_dry(Process& process) {
  return eventually([&] { return process.gpu.run(process.stream); });
}

bool stays_held_back(Process& process) {
  return never([&] { return process.gpu.run(process.stream); });
}

}  // namespace

TEST_CASE_FIXTURE(Lagging, "the opening stream waits for what the sender had queued") {
  const auto ref = holder.open(send_unwritten());
  uint64_t seen = 0;
  holder.gpu.launch(kMain, [&] { seen = word_in(ref); });
  CHECK(stays_held_back(holder));
  owner.gpu.run(kMain);
  CHECK(runs_dry(holder));
  CHECK(seen == 7);
  CHECK(holder.node.holder().waits_given_up() == 0);
}

TEST_CASE_FIXTURE(Lagging, "nothing is queued for a fence that has passed") {
  const Message message = send_unwritten();
  owner.gpu.run(kMain);
  const auto ref = holder.open(message);
  CHECK(holder.gpu.queued_commands(kMain) == 0);
}

TEST_CASE_FIXTURE(Lagging, "a resend of a block that is open waits too") {
  const auto ref = holder.open(owner.send(block));
  holder.node.open_again(send_unwritten().delivery, Process::kTimeout);
  CHECK(stays_held_back(holder));
  owner.gpu.run(kMain);
  CHECK(runs_dry(holder));
  CHECK(owner.node.unopened() == 0);
}

TEST_CASE_FIXTURE(Lagging, "the owner's other stream waits when it opens its own message") {
  const Message message = send_unwritten();
  owner.stream = kSide;
  const auto ref = owner.open(message);
  CHECK(ref->bytes().start == block);
  CHECK(stays_held_back(owner));
  owner.gpu.run(kMain);
  CHECK(runs_dry(owner));
}

TEST_CASE_FIXTURE(Lagging,
                  "the fences of thousands of sends behind one kernel pass with no further call") {
  Message message = send_unwritten();
  for (int i = 0; i < 2000; ++i) message = owner.send(block);
  CHECK(owner.gpu.queued_commands(kMain) < 1000);
  const auto ref = holder.open(message);
  CHECK(stays_held_back(holder));
  owner.gpu.run(kMain);
  owner.gpu.run_created_streams();
  CHECK(runs_dry(holder));
}

TEST_CASE_FIXTURE(Lagging, "a stream waits once for the messages that share a fence") {
  const Message message = send_unwritten();
  const auto refs = holder.node.open(std::vector(3000, message), Process::kTimeout);
  CHECK(holder.gpu.queued_commands(kMain) == 1);
  holder.stream = kSide;
  const auto on_another = holder.open(message);
  CHECK(stays_held_back(holder));
  owner.gpu.run(kMain);
  CHECK(runs_dry(holder));
}

TEST_CASE_FIXTURE(Lagging, "a drop waits for a stream that has been destroyed, and never asks it") {
  owner.stream = holder.stream = kSide;
  owner.stream_lasts = holder.stream_lasts = false;
  auto ref = holder.open(owner.send(block));
  holder.gpu.launch(kSide);
  for (Process* process : {&owner, &holder}) {
    process->stream = kMain;
    process->gpu.destroy(kSide);
  }
  Heap::free(block);
  ref.reset();
  holder.gpu.run(kMain);
  holder.gpu.run_created_streams();
  CHECK(never([&] { return owner.allocated() == 0; }));
  holder.gpu.run(kSide);
  holder.gpu.run_created_streams();
  CHECK(eventually([&] { return owner.allocated() == 0; }));
}

TEST_CASE_FIXTURE(Lagging,
                  "a block dropped during a foreign capture is released at the next drop") {
  holder.stream = kSide;
  auto first = holder.open(owner.send(block)), second = holder.open(owner.send(owner.make(0)));
  Heap::free(block);
  holder.gpu.set_capturing(kSide, true);
  first.reset();
  holder.gpu.set_capturing(kSide, false);
  second.reset();
  CHECK(eventually([&] { return owner.allocated() == 2 * kMiB; }));
}

TEST_CASE_FIXTURE(Lagging, "by default a sender that runs is waited for however long it takes") {
  const Message message = send_unwritten();
  const PeerFence fence = message.delivery.fences.at(0);
  Gates gates({std::chrono::milliseconds(5), /*only_if_stopped=*/true});
  gates.hold_back({&holder.gpu, kMain}, holder.node.holder().records_of(fence.peer, kNever), fence);
  CHECK(stays_held_back(holder));
  owner.gpu.run(kMain);
  CHECK(runs_dry(holder));
  CHECK(gates.given_up() == 0);
}

TEST_CASE_FIXTURE(Lagging, "a drop is published only once every stream that used it has passed") {
  auto ref = holder.open(owner.send(block));
  Heap::free(block);
  StreamHandle busy = kMain;
  holder.stream = kThird;
  SUBCASE("the opening stream") {}
  SUBCASE("the dropping thread's stream") {
    busy = kThird;
  }
  SUBCASE("a recorded stream") {
    holder.runtime.record_stream(ref->bytes().start + 4, {&holder.gpu, busy = kSide});
  }
  holder.gpu.launch(busy);
  ref.reset();
  CHECK(never([&] { return owner.allocated_after_collect() == 0; }));
  holder.gpu.run(busy);
  CHECK(eventually([&] { return owner.allocated() == 0; }));
}

TEST_CASE_FIXTURE(Lagging, "the owner's reuse waits for the stream that sent the block") {
  owner.stream = kSide;
  owner.node.revoke(send_unwritten().delivery, Process::kTimeout);
  Heap::free(block);
  owner.stream = kMain;
  CHECK(owner.make(1) != block);
  owner.gpu.run(kSide);
  CHECK(owner.make(1) == block);
}

TEST_CASE_FIXTURE(Lagging, "a forward waits for the forwarder's stream") {
  const auto ref = holder.open(owner.send(block));
  holder.gpu.launch(kMain);
  const auto forwarded = third.open(holder.send(ref->bytes().start));
  CHECK(stays_held_back(third));
  holder.gpu.run(kMain);
  CHECK(runs_dry(third));
}

TEST_CASE_FIXTURE(Lagging, "a forward still waits for the owner when the forwarder is lost") {
  auto forwarder = std::make_unique<Process>();
  auto ref = forwarder->open(send_unwritten());
  const Message message = forwarder->send(ref->bytes().start);
  ref.reset();
  forwarder.reset();
  const auto forwarded = third.open(message);
  CHECK(stays_held_back(third));
  owner.gpu.run(kMain);
  CHECK(runs_dry(third));
  CHECK(word_in(forwarded) == 7);
}

TEST_CASE_FIXTURE(Lagging, "a receiver that gives up its wait frees no other receiver's") {
  Process impatient({.allowed_uids = {}, .stream_timeout = std::chrono::milliseconds(10)});
  const Message message = send_unwritten();
  const auto first = impatient.open(message), second = holder.open(message);
  CHECK(runs_dry(impatient));
  CHECK(impatient.node.holder().waits_given_up() == 1);
  CHECK(stays_held_back(holder));
}

TEST_CASE_FIXTURE(Lagging, "nothing is queued on a capturing stream") {
  auto ref = holder.open(owner.send(block));
  const Message unready = send_unwritten();
  holder.gpu.set_capturing(kMain, true);
  CHECK_THROWS_WITH(holder.open(unready), doctest::Contains("Open it before the capture begins"));
  CHECK_THROWS_WITH(holder.send(ref->bytes().start), doctest::Contains("Send it after a replay"));
  CHECK(owner.node.revoke_older_than({}) == 1);

  Heap::free(block);
  ref.reset();
  collect(holder.runtime);
  CHECK(owner.allocated_after_collect() == 2 * kMiB);
  holder.gpu.set_capturing(kMain, false);
  resume_after_capture(holder.runtime);
  CHECK(owner.allocated_after_collect() == 0);
}

TEST_CASE_FIXTURE(Lagging, "running out first waits for this process's own drops") {
  owner.heap().supply().set_fraction(1.0 / 1024);
  const Address large = owner.make(1, 40 * kMiB);
  auto ref = owner.open(owner.send(large));
  Heap::free(large);
  owner.gpu.launch(kMain);
  ref.reset();
  CHECK_NOTHROW(owner.make(2, 40 * kMiB));
}

TEST_CASE_FIXTURE(Lagging, "a resend makes the GPU wait that the block was opened for") {
  const auto ref = holder.open(owner.send(block), 1);
  holder.node.open_again(send_unwritten().delivery, Process::kTimeout);
  CHECK(never([&] { return holder.other_gpu.run(kMain); }));
  CHECK(holder.gpu.queued_commands(kMain) == 0);
  owner.gpu.run(kMain);
  CHECK(eventually([&] { return holder.other_gpu.run(kMain); }));
}

TEST_CASE("whoever is sent data that may be incomplete is told so, down the chain") {
  Process holder, third, fourth;
  Process owner;
  owner.gpu.launch(kMain);
  const auto first = holder.open(owner.send(owner.make(0)));
  Message forwarded = holder.send(first->bytes().start);
  forwarded.delivery.fences = {{forwarded.block.id.owner, 0, PeerFence::kLost}};
  const auto second = third.open(forwarded);
  CHECK(third.node.holder().waits_given_up() == 1);
  const auto last = fourth.open(third.send(second->bytes().start));
  CHECK(fourth.node.holder().waits_given_up() == 1);
  owner.gpu.run(kMain);
}
