#include "ipc/wire/ticket.h"

#include <doctest/doctest.h>

using namespace ipcrc;

namespace {

using Numbers = std::vector<int64_t>;

bool fits(const Numbers& sizes, const Numbers& strides, int64_t offset, size_t nbytes) {
  return Geometry{sizes, strides, offset, 4}.fits_in(nbytes);
}

std::string ticket_of(const TreeWriter& tree, size_t least_size = 0) {
  return Ticket{{{StorageRecord::kMeta, 40}}, {}, tree.bytes()}.encode(least_size);
}

TreeWriter nested(size_t depth) {
  TreeWriter tree;
  while (depth-- > 0) tree.add(Tag::kList, 1);
  tree.add(Tag::kNone);
  return tree;
}

}  // namespace

TEST_CASE("a geometry fits exactly when its last element does, whatever overflows") {
  CHECK(fits({2, 5}, {5, 1}, 0, 40));
  CHECK_FALSE(fits({2, 5}, {5, 1}, 0, 39));
  CHECK_FALSE(fits({2, 5}, {5, 1}, 1, 40));
  CHECK(fits({0, 5}, {5, 1}, 99, 0));
  CHECK(fits({1000}, {0}, 9, 40));
  CHECK_FALSE(fits({2}, {-1}, 1, 40));
  CHECK_FALSE(fits({2}, {1}, -1, 40));
  CHECK_FALSE(fits({2}, {}, 0, 40));
  CHECK_FALSE(fits({5}, {int64_t{1} << 62}, 0, 40));
  CHECK_FALSE(fits({2, 2}, {INT64_MAX, INT64_MAX}, 2, 40));
  CHECK_FALSE(fits({INT64_MAX, INT64_MAX}, {0, 0}, 0, 40));
}

TEST_CASE("a ticket may be nested to the limit, and padded") {
  CHECK_NOTHROW(Ticket::decode(ticket_of(nested(Ticket::kDeepest))));
  const std::string padded = ticket_of(nested(1), 1024);
  CHECK(padded.size() == 1024);
  CHECK(Ticket::decode(padded).storages.at(0).nbytes == 40);
}

TEST_CASE("a ticket with a good checksum is refused if it lies") {
  TreeWriter tree;
  const Numbers ten{10}, eleven{11}, one{1};
  SUBCASE("too deep") {
    tree = nested(Ticket::kDeepest + 1);
  }
  SUBCASE("too deep through repeats") {
    tree.add(Tag::kList, Ticket::kDeepest);
    tree.add(Tag::kList, 0);
    for (size_t earlier = 0; earlier + 1 < Ticket::kDeepest; ++earlier) {
      tree.add(Tag::kList, 1);
      tree.add(Tag::kRepeat, earlier);
    }
  }
  SUBCASE("a repeat of a short text") {
    tree.add(Tag::kList, 2);
    tree.add(Tag::kText, "short");
    tree.add(Tag::kRepeat, 0);
  }
  SUBCASE("more items than bytes") {
    tree.add(Tag::kList, UINT64_MAX);
  }
  SUBCASE("more text than bytes") {
    tree.add(Tag::kText, uint64_t{1} << 40);
  }
  SUBCASE("a key without a value") {
    tree.add(Tag::kDict, 1);
    tree.add(Tag::kNone);
  }
  SUBCASE("a composite that contains itself") {
    tree.add(Tag::kComposite, 1);
    tree.add(Tag::kRepeat, 0);
  }
  SUBCASE("a storage that it does not have") {
    tree.add({1, 0, 0}, {ten, one, 0, 4});
  }
  SUBCASE("a tensor that leaves its storage") {
    tree.add({0, 0, 0}, {eleven, one, 0, 4});
  }
  SUBCASE("a second tree") {
    tree.add(Tag::kNone);
    tree.add(Tag::kBool, 1);
  }
  CHECK_THROWS_WITH_AS(Ticket::decode(ticket_of(tree)), doctest::Contains("Pass it on unchanged"),
                       ShareError);
}
