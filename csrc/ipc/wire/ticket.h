// The bytes of a ticket: its storages, with a message for each that has data, and then one tree of
// values and tensors. A tree is written item by item, each container before what is in it.
#pragma once

#include <span>

#include "ipc/wire/message.h"

namespace ipcrc {

// How a tensor lies in its storage. The counts are of elements.
struct Geometry {
  std::span<const int64_t> sizes;
  std::span<const int64_t> strides;
  int64_t offset;
  size_t element_size;

  // Whether every element lies within `nbytes`. No values can make it overflow.
  bool fits_in(size_t nbytes) const;
};

enum class Tag : uint8_t {
  kNone,
  // These have a number.
  kBool,
  kInt,
  kFloat,
  kRepeat,  // an earlier repeatable item; those are numbered in the order in which they end
  // These have bytes.
  kHugeInt,  // in hexadecimal
  kText,
  kBytes,
  // These are followed by their items.
  kList,
  kTuple,
  kDict,         // keys and values in turn
  kOrderedDict,  // the same, and then its `_metadata`
  kComposite,    // the parts of an object that Python code splits and reassembles
  kTensor,
};

// Bytes of this length or more are written once, however often they appear.
constexpr size_t kLongBytes = 64;

// Whether a later kRepeat may stand for the item. `number` is its count of bytes, if it has bytes.
inline bool is_repeatable(Tag tag, uint64_t number) {
  return tag >= Tag::kList || (tag >= Tag::kHugeInt && number >= kLongBytes);
}

struct TensorRecord {
  enum Flag : uint32_t { kParameter = 1, kRequiresGrad = 2, kConjugate = 4, kNegative = 8 };

  uint32_t storage;
  uint32_t flags;
  // An at::ScalarType, which only the torch layer interprets.
  uint32_t dtype;
};

struct StorageRecord {
  static constexpr int64_t kMeta = Driver::kHostIndex - 1;

  // The sender's index of the device, or kMeta.
  int64_t device;
  uint64_t nbytes;

  bool has_data() const { return nbytes > 0 && device != kMeta; }
};

class TreeWriter : private Writer {
 public:
  using Writer::bytes;

  // For a container, the number counts its items.
  void add(Tag tag, uint64_t number = 0);
  void add(Tag tag, std::string_view bytes);
  void add(TensorRecord tensor, const Geometry& geometry);
};

class TreeReader {
 public:
  // An item's views are valid until the next item is read.
  struct Item {
    Tag tag;
    uint64_t number = 0;
    std::string_view bytes = {};
    TensorRecord tensor = {};
    Geometry geometry = {};
  };

  explicit TreeReader(std::string_view tree) : from_(tree) {}
  Item next();
  std::string_view rest() const { return from_.rest(); }

 private:
  Reader from_;
  std::vector<int64_t> dimensions_;
};

struct Ticket {
  static constexpr size_t kLargest = kGiB;
  static constexpr size_t kDeepest = 100;

  std::vector<StorageRecord> storages;
  // For the storages that have data, in their order.
  std::vector<Message> messages;
  std::string_view tree;
  // Whether an open needs one of the first message's reads.
  bool strict = false;

  // The most that a ticket can come to, with a tree of this size and so many storages.
  static size_t size_bound(size_t tree_size, size_t storages);
  // The sender's errors at the two limits. They are out of line, to keep the encoder's loop small.
  [[noreturn]] static void throw_too_deep();
  [[noreturn]] static void throw_too_large(size_t limit);
  // Pads with zeros up to `least_size`.
  std::string encode(size_t least_size = 0) const;
  // Throws BadMessage unless every count, index and tensor is in range. The tree stays in `bytes`.
  static Ticket decode(std::string_view bytes);
};

}  // namespace ipcrc
