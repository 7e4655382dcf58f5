#include "runtime/publishing.h"

#include "ipc/node.h"
#include "runtime/sleep.h"

namespace ipcrc {
namespace {

// Detaching waits for the device, so closing leaves it for a later call that may.
void detach_closed(Runtime& runtime) {
  if (runtime.captures().any_under_way()) return;
  for (const auto& [memory, driver] : runtime.node().publications().take_attached()) {
    driver->streams()->detach(memory->as<void>());
  }
}

Publication::Contents open_contents(Node& node, std::span<const Message> messages, Opening opening,
                                    Duration timeout) {
  opening.of_publication = true;
  Publication::Contents contents{node.open_unspent(messages, timeout, std::nullopt, opening), {}};
  for (const auto& ref : contents.refs) {
    for (const auto& [range, residence] : node.residences_under(ref->bytes())) {
      if (!residence) continue;
      const Range part = overlap(ref->bytes(), range);
      residence->note_published({part.start - range.start, part.size});
      contents.residences.insert(residence);
    }
  }
  // Any member may be the last, and must then be able to hand all of it over.
  bool lacks = false;
  for (const ResidencePtr& residence : contents.residences) {
    if (residence->is_asleep() || residence->can_hand_over()) continue;
    residence->ask_for_descriptor();
    lacks = true;
  }
  if (lacks) node.residences().poke();
  return contents;
}

void wake_contents(Runtime& runtime, const Publication::Contents& contents,
                   std::span<const Message> messages, const Region* region, Duration timeout) {
  for (const auto& ref : contents.refs) {
    const std::optional<BlockView> own = Heap::view(ref->bytes().start);
    if (!own || own->sleep == Sleep::kAwake) continue;
    Heap* const heap = Heap::of(ref->bytes().start);
    wake_regions(runtime, {&heap, 1}, {&own->region, 1});
  }
  std::vector<ResidencePtr> asleep;
  std::ranges::copy_if(contents.residences, std::back_inserter(asleep), &Residence::is_asleep);
  if (asleep.empty()) return;
  const std::vector<Residence::Waking> resident = make_resident(runtime, asleep);
  // An open maps what is resident.
  for (auto& ref : runtime.node().open_unspent(messages, timeout, std::nullopt, {region})) {
    HoldRef::undo(std::move(ref));
  }
}

}  // namespace

Ticket published_ticket(std::string_view bytes, const Peer& member) {
  Ticket ticket = Ticket::decode(bytes);
  for (Message& message : ticket.messages) {
    message.delivery = {message.block.id, member, 0, message.delivery.device_index, {}};
  }
  return ticket;
}

std::shared_ptr<Publication> publish(Runtime& runtime, std::string_view name, const NameKey& key,
                                     std::string_view ticket, bool replace, Duration timeout) {
  Node& node = runtime.node();
  detach_closed(runtime);
  const std::vector<Message> messages = published_ticket(ticket, node.endpoint().self).messages;
  size_t nbytes = 0;
  bool is_on_gpu = false;
  for (const Message& message : messages) {
    nbytes += message.storage.size;
    is_on_gpu |= message.block.device != Uuid{};
  }
  const auto publication = std::make_shared<Publication>(
      node.publications(), std::make_unique<PublicationFile>(name, ticket, nbytes, is_on_gpu),
      open_contents(node, messages, {nullptr}, timeout));
  publication->write_first_version();
  publication->listen(key, take_name(node.endpoint().rendezvous, key, replace));
  return publication;
}

std::shared_ptr<Publication> attach(Runtime& runtime, const NameKey& key, FoundPublication found,
                                    std::span<const Message> messages, Opening opening,
                                    Duration timeout) {
  Node& node = runtime.node();
  detach_closed(runtime);
  Publication::Contents contents = open_contents(node, messages, opening, timeout);
  if (!opening.only_to_keep) wake_contents(runtime, contents, messages, opening.region, timeout);
  const auto publication = std::make_shared<Publication>(node.publications(), std::move(found.file),
                                                         std::move(contents));
  publication->listen(key, std::move(found.sockets));
  return publication;
}

}  // namespace ipcrc
