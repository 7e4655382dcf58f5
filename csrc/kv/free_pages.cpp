#include "kv/free_pages.h"

#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <vector>

#include "kv/lmdb_pages.h"

namespace ipcrc::kv {
namespace {

using mdb::NodeHeader;
using mdb::PageHeader;

class FreeTree {
 public:
  FreeTree(int file, size_t page_size, size_t pages)
      : file_(file), page_size_(page_size), pages_(pages), reads_left_(pages) {}

  // Those that lie past the end of the file. False if the tree itself is damaged.
  bool find_missing(size_t txn, std::vector<uint64_t>& found) {
    std::vector<uint64_t> pending(1);
    if (!read(txn % 2 * page_size_ + mdb::kFreeRootOffset, pending.data())) return false;
    while (!pending.empty()) {
      const uint64_t page = pending.back();
      pending.pop_back();
      if (!visit(page, pending, found)) return false;
    }
    return true;
  }

 private:
  bool visit(uint64_t page, std::vector<uint64_t>& children, std::vector<uint64_t>& found) {
    const size_t start = page * page_size_;
    PageHeader header;
    // A damaged tree may have a cycle.
    if (page >= pages_ || reads_left_-- == 0 || !read(start, &header)) return false;
    if (!(header.flags & (PageHeader::kBranch | PageHeader::kLeaf))) return false;
    for (size_t entry = sizeof(header); entry < header.offsets_end; entry += sizeof(uint16_t)) {
      uint16_t offset;
      NodeHeader node;
      if (!read(start + entry, &offset) || !read(start + offset, &node)) return false;
      if (header.flags & PageHeader::kBranch) {
        children.push_back(node.value_size | uint64_t{node.flags} << 32);
      } else if (!read_list(node, start + offset + sizeof(node) + node.key_size, found)) {
        return false;
      }
    }
    return true;
  }

  // A value is a count, and then so many page numbers.
  bool read_list(const NodeHeader& node, size_t at, std::vector<uint64_t>& found) const {
    uint64_t page, count;
    if (node.flags & NodeHeader::kValueIsLarge) {
      if (!read(at, &page) || page >= pages_) return false;
      at = page * page_size_ + sizeof(PageHeader);
    }
    if (!read(at, &count) || count >= node.value_size / sizeof(count)) return false;
    std::vector<uint64_t> list(count);
    if (!read(at + sizeof(count), list.data(), count)) return false;
    std::ranges::copy_if(list, std::back_inserter(found), [&](auto n) { return n >= pages_; });
    return true;
  }

  template <class T>
  bool read(size_t at, T* into, size_t count = 1) const {
    const size_t bytes = count * sizeof(T);
    return ::pread(file_, into, bytes, static_cast<off_t>(at)) == static_cast<ssize_t>(bytes);
  }

  const int file_;
  const size_t page_size_, pages_;
  size_t reads_left_;
};

}  // namespace

bool are_last_pages_free(int file, size_t page_size, size_t txn, size_t first, size_t last) {
  std::vector<uint64_t> found;
  // No page is listed twice.
  return FreeTree(file, page_size, first).find_missing(txn, found) &&
         found.size() == last + 1 - first;
}

}  // namespace ipcrc::kv
