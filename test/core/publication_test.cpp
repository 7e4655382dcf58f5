// Turns with a publication, while the members' streams lag.
#include <doctest/doctest.h>

#include <future>

#include "process_fixture.h"
#include "publishing_fixture.h"

using namespace ipcrc;

namespace {

Time soon() {
  return Clock::now() + std::chrono::milliseconds(20);
}

struct Members {
  const NameKey key = key_for(Peer::random().name);
  Process trainer, engine;
  const Address block = trainer.make(0);
  std::shared_ptr<Publication> written = publish_block(trainer.runtime, key, trainer.send(block));
  const Attached attached = attach_block(engine.runtime, key);
  Publication& read = *attached.publication;

  void write(uint64_t value) {
    const auto turn = written->write(kNever);
    trainer.gpu.launch(trainer.stream, [this, value] { word_at(block) = value; });
    turn->end(true);
  }
  uint64_t queue_read(uint64_t& seen) {
    const auto turn = read.read(kNever);
    engine.gpu.launch(engine.stream, [&] { seen = word_in(attached.ref); });
    turn->end(true);
    return turn->version();
  }
};

}  // namespace

TEST_CASE_FIXTURE(Members, "reads and writes run on the device in the order of their turns") {
  uint64_t first = 0, second = 0;
  write(1);
  CHECK(queue_read(first) == 1);
  trainer.stream = kSide;
  write(2);
  CHECK(queue_read(second) == 2);

  CHECK(!engine.gpu.run(kMain));
  CHECK(!trainer.gpu.run(kSide));
  CHECK(!read.wait_newer(0, soon()));
  CHECK(trainer.gpu.run(kMain));
  CHECK(read.wait_newer(0, soon()));
  CHECK(!read.wait_newer(1, soon()));
  CHECK(!trainer.gpu.run(kSide));
  CHECK(!engine.gpu.run(kMain));
  CHECK(trainer.gpu.run(kSide));
  CHECK(engine.gpu.run(kMain));
  CHECK(std::pair(first, second) == std::pair<uint64_t, uint64_t>(1, 2));
}

TEST_CASE_FIXTURE(Members, "a turn queues nothing on an idle stream") {
  written->write(kNever)->end(true);
  read.read(kNever)->end(true);
  CHECK(read.version() == 1);
  CHECK(trainer.gpu.queued_commands(kMain) + engine.gpu.queued_commands(kMain) == 0);
}

TEST_CASE_FIXTURE(Members, "a write waits for the readers of more streams than there are lanes") {
  std::array<uint64_t, PublicationFile::kLanes + 3> seen;
  for (size_t i = 0; i < seen.size(); ++i) {
    engine.stream = stream_number(16 * (i + 1));
    queue_read(seen[i]);
  }
  write(1);
  for (size_t i = seen.size(); i-- > 1;) engine.gpu.run(stream_number(16 * (i + 1)));
  CHECK(!trainer.gpu.run(kMain));
  for (size_t i = 0; i < seen.size(); ++i) CHECK(engine.gpu.run(stream_number(16 * (i + 1))));
  CHECK(trainer.gpu.run(kMain));
  CHECK(std::ranges::count(seen, 0) == seen.size());
}

TEST_CASE_FIXTURE(Members, "a member that closes keeps its seat until its write has run") {
  uint64_t seen = 0;
  write(1);
  written.reset();
  CHECK(queue_read(seen) == 1);
  CHECK(never([&] { return engine.gpu.run(kMain); }));
  trainer.gpu.run(kMain);
  CHECK(engine.gpu.run(kMain));
  CHECK(seen == 1);
}

TEST_CASE_FIXTURE(Members, "a writer that waits keeps new readers out, but not a nested read") {
  const auto outer = read.read(kNever);
  auto writer = std::async(std::launch::async, [&] { written->write(kNever)->end(true); });
  const auto is_kept_out = [&] {
    return std::async(std::launch::async, [&] { return error_of([&] { read.read(soon()); }); })
        .get();
  };
  CHECK(eventually([&] { return is_kept_out() == ShareError::Kind::kTimeout; }));
  CHECK(read.read(soon())->version() == 0);
  outer->end(true);
  writer.get();
  CHECK(read.version() == 1);
}

TEST_CASE_FIXTURE(Members, "a turn can't be captured, and the refusal changes nothing") {
  trainer.gpu.set_capturing(kMain, true);
  CHECK_THROWS_WITH(written->write(kNever), doctest::Contains("around the graph's replay"));
  trainer.gpu.set_capturing(kMain, false);
  CHECK(read.read(soon())->version() == 0);
}
