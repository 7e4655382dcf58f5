#include "ipc/wire/ticket.h"

#include <algorithm>

namespace ipcrc {
namespace {

constexpr char kTicketKind = 'T';

bool has_bytes(Tag tag) {
  return tag >= Tag::kHugeInt && tag <= Tag::kBytes;
}

bool has_items(Tag tag) {
  return tag >= Tag::kList && tag <= Tag::kComposite;
}

std::string_view bytes_in(std::span<const int64_t> numbers) {
  return {reinterpret_cast<const char*>(numbers.data()), numbers.size_bytes()};
}

// Reads one item and all that is in it, and returns how many levels it has. `repeatable` has the
// levels of each repeatable item so far, so that a repeat can't nest deeper than the limit either.
size_t check_item(TreeReader& tree, std::span<const StorageRecord> storages, size_t depth,
                  std::vector<uint8_t>& repeatable) {
  const TreeReader::Item item = tree.next();
  require_in_range(item.tag != Tag::kRepeat || item.number < repeatable.size());
  size_t levels = item.tag == Tag::kRepeat ? repeatable[item.number] : has_items(item.tag);
  if (depth + levels > Ticket::kDeepest) throw bad_message("is nested too deeply");
  if (has_items(item.tag)) {
    require_in_range(item.tag != Tag::kDict || item.number % 2 == 0);
    require_in_range(item.tag != Tag::kOrderedDict || item.number % 2 == 1);
    for (uint64_t i = 0; i < item.number; ++i) {
      levels = std::max(levels, 1 + check_item(tree, storages, depth + 1, repeatable));
    }
  }
  if (item.tag == Tag::kTensor) {
    require_in_range(item.tensor.storage < storages.size() &&
                     item.geometry.fits_in(storages[item.tensor.storage].nbytes));
  }
  if (is_repeatable(item.tag, item.number)) repeatable.push_back(static_cast<uint8_t>(levels));
  return levels;
}

}  // namespace

bool Geometry::fits_in(size_t nbytes) const {
  if (sizes.size() != strides.size() || offset < 0 || element_size == 0) return false;
  const auto negative = [](int64_t number) { return number < 0; };
  if (std::ranges::any_of(sizes, negative) || std::ranges::any_of(strides, negative)) return false;
  if (std::ranges::count(sizes, 0) > 0) return true;
  int64_t last = offset, elements = 1;
  for (size_t i = 0; i < sizes.size(); ++i) {
    int64_t span = 0;
    if (__builtin_mul_overflow(sizes[i] - 1, strides[i], &span) ||
        __builtin_add_overflow(last, span, &last) ||
        __builtin_mul_overflow(elements, sizes[i], &elements)) {
      return false;
    }
  }
  return static_cast<size_t>(last) < nbytes / element_size;
}

void TreeWriter::add(Tag tag, uint64_t number) {
  Writer::add(tag);
  if (tag != Tag::kNone) Writer::add(number);
}

void TreeWriter::add(Tag tag, std::string_view bytes) {
  add(tag, bytes.size());
  append(bytes);
}

void TreeWriter::add(TensorRecord tensor, const Geometry& geometry) {
  add(Tag::kTensor, geometry.sizes.size());
  Writer::add(tensor);
  Writer::add(geometry.offset);
  Writer::add(static_cast<uint8_t>(geometry.element_size));
  append(bytes_in(geometry.sizes));
  append(bytes_in(geometry.strides));
}

TreeReader::Item TreeReader::next() {
  Item item{from_.take<Tag>()};
  require_in_range(item.tag <= Tag::kTensor);
  if (item.tag != Tag::kNone) item.number = from_.take<uint64_t>();
  if (has_bytes(item.tag)) item.bytes = from_.take_bytes(item.number);
  if (item.tag != Tag::kTensor) return item;

  item.tensor = from_.take<TensorRecord>();
  item.geometry.offset = from_.take<int64_t>();
  item.geometry.element_size = from_.take<uint8_t>();
  require_in_range(item.number <= rest().size() / (2 * sizeof(int64_t)));
  dimensions_.resize(2 * item.number);
  for (int64_t& number : dimensions_) number = from_.take<int64_t>();
  item.geometry.sizes = std::span(dimensions_).first(item.number);
  item.geometry.strides = std::span(dimensions_).last(item.number);
  return item;
}

size_t Ticket::size_bound(size_t tree_size, size_t storages) {
  constexpr size_t kEach =
      sizeof(StorageRecord) + sizeof(Message) + Delivery::kMostFences * sizeof(PeerFence);
  return 64 + tree_size + storages * kEach;
}

void Ticket::throw_too_deep() {
  throw std::invalid_argument("share() takes " + std::to_string(kDeepest) +
                              " levels of nesting, and this has more, or contains itself. "
                              "Flatten it.");
}

void Ticket::throw_too_large(size_t limit) {
  throw std::invalid_argument("a ticket can have " + format_size(limit) +
                              ", and this one could need more. Share it in parts, and put large "
                              "plain values into tensors.");
}

std::string Ticket::encode(size_t least_size) const {
  EnvelopeWriter to(kTicketKind, size_bound(tree.size(), storages.size()));
  to.add(static_cast<uint32_t>(storages.size())).add(uint32_t{strict});
  auto message = messages.begin();
  for (const StorageRecord& storage : storages) {
    to.add(storage);
    if (storage.has_data()) (message++)->write(to);
  }
  to.append(tree);
  to.append(std::string(least_size - std::min(least_size, to.bytes().size()), '\0'));
  return to.seal();
}

Ticket Ticket::decode(std::string_view bytes) {
  if (bytes.size() > kLargest) throw bad_message("is larger than any ticket");
  EnvelopeReader from(bytes, kTicketKind);
  Ticket ticket;
  const size_t count = from.take<uint32_t>();
  const auto strict = from.take<uint32_t>();
  require_in_range(strict <= 1);
  ticket.strict = strict;
  ticket.messages.reserve(std::min(count, bytes.size() / sizeof(BlockRef)));
  while (ticket.storages.size() < count) {
    const StorageRecord storage = ticket.storages.emplace_back(from.take<StorageRecord>());
    require_in_range(storage.device >= StorageRecord::kMeta && storage.device <= INT8_MAX &&
                     storage.nbytes <= INT64_MAX);
    if (!storage.has_data()) continue;
    require_in_range(ticket.messages.emplace_back(Message::read(from)).storage.size ==
                     storage.nbytes);
  }
  ticket.tree = from.rest();
  TreeReader tree(ticket.tree);
  std::vector<uint8_t> repeatable;
  check_item(tree, ticket.storages, 0, repeatable);
  if (tree.rest().find_first_not_of('\0') != std::string_view::npos) {
    throw bad_message("goes on after its end");
  }
  return ticket;
}

}  // namespace ipcrc
