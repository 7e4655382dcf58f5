// What a table knows of LMDB 0.9's pages. They are part of its stored format, and so never change.
#pragma once

#include <cstddef>
#include <cstdint>

namespace ipcrc::kv::mdb {

struct PageHeader {
  static constexpr uint16_t kBranch = 1, kLeaf = 2;

  uint64_t number;
  uint16_t unused, flags;
  // The offsets of the page's nodes follow the header, up to here.
  uint16_t offsets_end, nodes_start;
};

// A key follows it, and in a leaf then the value. A large value has pages of its own, in which it
// follows one PageHeader, and the node has the number of the first.
struct NodeHeader {
  static constexpr uint16_t kValueIsLarge = 1;

  // In a branch these two are a child's page number.
  uint32_t value_size;
  uint16_t flags, key_size;
};

// Transaction n leaves the root of the tree of free pages at this offset in page n % 2.
inline constexpr size_t kFreeRootOffset = 80;

}  // namespace ipcrc::kv::mdb
