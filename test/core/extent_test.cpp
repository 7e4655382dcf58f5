// Extents, and the backings that come and go under their addresses.
#include "memory/extent.h"

#include <doctest/doctest.h>

#include "memory/mapped_memory.h"
#include "memory/reservation.h"
#include "test_driver.h"

using namespace ipcrc;

namespace {

struct OneExtent {
  static constexpr size_t kSize = 2 * kMiB;

  TestDriver driver;
  MappedMemory memory{driver};
  const std::unique_ptr<Reservation> addresses = Reservation::make(driver, 2 * kSize, kSize);
  const Address start = addresses->range().start;
  Extent extent{{start, kSize}, memory.create(kSize)};
};

}  // namespace

TEST_CASE_FIXTURE(OneExtent,
                  "an extent keeps its address, and has a new id, when its backing is replaced") {
  const ExtentId id = extent.id();
  word_at(start) = 1;
  std::shared_ptr<Backing> first = extent.unback();
  CHECK_FALSE(driver.can_access(start));
  extent.back(memory.create(kSize));
  CHECK(word_at(start) == 0);

  extent.back(std::move(first));
  CHECK(word_at(start) == 1);
  CHECK(extent.id() != id);
  CHECK(driver.created_bytes() == kSize);
}

TEST_CASE_FIXTURE(OneExtent, "a backing that fails to map leaves the extent with none") {
  for (const auto call : {TestDriver::Call::kMap, TestDriver::Call::kGrant}) {
    driver.fail(call);
    CHECK_THROWS(extent.back(memory.create(kSize)));
    CHECK(extent.backing() == nullptr);
    CHECK(driver.mapped_bytes() + driver.created_bytes() == 0);
  }
}

TEST_CASE_FIXTURE(OneExtent, "an imported backing is the same memory, and can be handed on") {
  word_at(start) = 7;
  Extent imported({start + kSize, kSize}, import_backing(driver, extent.backing()->export_file()));
  extent.unback();
  CHECK(word_at(start + kSize) == 7);
  extent.back(import_backing(driver, imported.backing()->export_file()));
  CHECK(word_at(start) == 7);
}
