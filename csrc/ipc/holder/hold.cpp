#include "ipc/holder/hold.h"

namespace ipcrc {

Hold::Extras& Hold::extras() {
  if (!extras_) extras_ = std::make_unique<Extras>();
  return *extras_;
}

void Hold::map(std::span<std::shared_ptr<Import>> imports) {
  if (imports.size() > 1) extras().higher.assign(imports.begin() + 1, imports.end());
  if (!imports.empty()) lowest_ = std::move(imports[0]);
  address_ = lowest_ ? lowest_->to_local(owners_range.start) : owners_range.start;
}

ImportList Hold::imports() const {
  ImportList imports;
  if (lowest_) imports.push_back(lowest_);
  if (extras_) imports.insert(imports.end(), extras_->higher.begin(), extras_->higher.end());
  return imports;
}

BlockRef Hold::block(const Peer& owner) const {
  Layout layout;
  for (const auto& import : imports()) layout.add(import->id());
  return {{owner, slot, generation}, home()->uuid(), lowest_->arena(), owners_range, layout};
}

StreamSet Hold::streams() const {
  StreamSet streams = extras_ ? extras_->other_streams : StreamSet();
  streams.add(first_stream_);
  return streams;
}

bool Hold::has_only(Stream stream) const {
  return stream == first_stream_ && (!extras_ || extras_->other_streams.empty());
}

void Hold::add_stream(Stream stream) {
  if (stream != first_stream_) extras().other_streams.add(stream);
}

std::vector<Driver*> Hold::cached_for() const {
  if (extras_ && !extras_->cached_for.empty()) return extras_->cached_for;
  return {first_stream_.driver};
}

void Hold::note_cached_for(Driver& driver) {
  std::vector<Driver*>& drivers = extras().cached_for;
  if (std::ranges::count(drivers, &driver) == 0) drivers.push_back(&driver);
}

void Hold::add_awaited(Awaited awaited) {
  std::erase_if(extras().awaited, [&](const Awaited& earlier) {
    const auto& [peer, fence] = earlier;
    if (!peer) return !awaited.first;
    return peer->has_passed(fence) ||
           (peer == awaited.first && fence.counter == awaited.second.counter &&
            fence.value <= awaited.second.value);
  });
  extras_->awaited.push_back(std::move(awaited));
}

std::vector<PeerFence> Hold::still_awaited() const {
  std::vector<PeerFence> fences;
  if (!extras_) return fences;
  for (const auto& [peer, fence] : extras_->awaited) {
    if (peer && peer->has_passed(fence)) continue;
    // The fence may have passed just before the peer ended, so check it again.
    const bool lost = !peer || (peer->watch.gone() && !peer->has_passed(fence));
    fences.push_back(lost ? PeerFence{fence.peer, 0, PeerFence::kLost} : fence);
  }
  return fences;
}

}  // namespace ipcrc
