#include "heap/free_lists.h"

#include <doctest/doctest.h>

#include <random>
#include <set>

using namespace ipcrc;

TEST_CASE("free lists find a block whenever one fits, and a nearly smallest one") {
  std::mt19937_64 random(1);
  const auto any_size = [&] {
    return kBlockAlignment * (1 + random() % (size_t{1} << (random() % 36)));
  };
  FreeLists lists;
  std::vector<Block> blocks(64);
  std::multiset<size_t> sizes;
  for (int step = 0; step < 20000; ++step) {
    Block& block = blocks[random() % blocks.size()];
    if (block.size != 0) {
      lists.remove(block);
      sizes.erase(sizes.find(std::exchange(block.size, 0)));
    } else {
      sizes.insert(block.size = any_size());
      lists.insert(block);
    }
    REQUIRE(lists.largest() == (sizes.empty() ? 0 : *sizes.rbegin()));

    const size_t wanted = any_size();
    const auto best = sizes.lower_bound(wanted);
    const Block* found = lists.find_thoroughly(wanted);
    REQUIRE((found != nullptr) == (best != sizes.end()));
    if (found == nullptr) continue;
    REQUIRE(found->size >= wanted);
    REQUIRE(found->size <= *best + *best / 32);
    if (const Block* quick = lists.find(wanted)) REQUIRE(quick->size >= wanted);
  }
}
