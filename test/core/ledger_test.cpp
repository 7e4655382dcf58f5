#include "ipc/wire/ledger.h"

#include <doctest/doctest.h>
#include <sys/stat.h>

using namespace ipcrc;

TEST_CASE("an open vetoes a closing, and fails after one") {
  const Descriptor file = Ledger::create_file();
  Ledger owners(file);
  const Ledger holders(file);
  owners.begin_closing(3, 0);
  CHECK(holders.confirm(3, 0));
  CHECK_FALSE(owners.finish_closing(3, 0));

  owners.begin_closing(3, 0);
  CHECK(owners.finish_closing(3, 0));
  CHECK_FALSE(holders.confirm(3, 0));
  CHECK(holders.confirm(3, 1));

  owners.begin_closing(3, 1);
  CHECK_FALSE(holders.confirm(3, 0));
  CHECK_MESSAGE(owners.finish_closing(3, 1), "a stale open vetoes nothing");
}

TEST_CASE("a full queue of releases sets the dirty bit") {
  const Descriptor file = HolderTable::create_file();
  HolderTable holders(file), owners(file);
  holders.release(0);
  CHECK_FALSE(owners.take_dirty());
  for (Slot slot = 0; slot < 100'000; ++slot) holders.release(slot);
  CHECK(owners.take_dirty());
  CHECK_FALSE(owners.take_dirty());
}

TEST_CASE("a queue loses nothing, refuses when full, and keeps only its unread part in memory") {
  const Descriptor file = HolderTable::create_file();
  HolderTable holders(file), owners(file);
  uint64_t pushed = 0, taken = 0;
  bool in_order = true;
  for (int round = 0; round < 2; ++round) {
    // Off a chunk's boundary, where giving memory back could lose the newest entries.
    for (int i = 0; i < 100; ++i) REQUIRE(holders.spends().push({pushed++, 1}));
    owners.spends().take_all([&](Spend spend) { in_order &= spend.credit == taken++; });
    while (holders.spends().push({pushed, 1})) ++pushed;
    owners.spends().take_all([&](Spend spend) { in_order &= spend.credit == taken++; });
  }
  CHECK(in_order);
  CHECK(taken == pushed);
  CHECK(pushed > 4'000'000);
  struct stat status;
  REQUIRE(::fstat(file.get(), &status) == 0);
  CHECK(status.st_blocks * 512 < 4 * static_cast<int64_t>(kMiB));
}

TEST_CASE("a holder wakes the owner once for each time that it goes to sleep") {
  const Descriptor file = HolderTable::create_file();
  HolderTable holders(file), owners(file);
  CHECK(owners.arm_doorbell());
  holders.release(1);
  CHECK(holders.disarm_doorbell());
  CHECK_FALSE(holders.disarm_doorbell());
  CHECK_FALSE(owners.arm_doorbell());
}
