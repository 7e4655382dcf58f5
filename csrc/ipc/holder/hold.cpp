#include "ipc/holder/hold.h"

namespace ipcrc {

Hold::Extras& Hold::extras() {
  if (!extras_) extras_ = std::make_unique<Extras>();
  return *extras_;
}

void Hold::map(std::span<std::shared_ptr<Import>> cover) {
  if (cover.size() > 1) extras().higher.assign(cover.begin() + 1, cover.end());
  if (!cover.empty()) lowest_ = std::move(cover[0]);
  address_ = lowest_ ? lowest_->to_local(owners_range.start) : owners_range.start;
}

ImportList Hold::cover() const {
  ImportList cover;
  if (lowest_) cover.push_back(lowest_);
  if (extras_) cover.insert(cover.end(), extras_->higher.begin(), extras_->higher.end());
  return cover;
}

BlockRef Hold::block(const Peer& owner) const {
  Layout layout;
  for (const auto& import : cover()) layout.add(import->id());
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
    const auto& [peer, mark] = earlier;
    if (!peer) return !awaited.first;
    return peer->has_reached(mark) ||
           (peer == awaited.first && mark.counter == awaited.second.counter &&
            mark.value <= awaited.second.value);
  });
  extras_->awaited.push_back(std::move(awaited));
}

std::vector<PeerFence> Hold::still_awaited() const {
  std::vector<PeerFence> fences;
  if (!extras_) return fences;
  for (const auto& [peer, mark] : extras_->awaited) {
    if (peer && peer->has_reached(mark)) continue;
    // It may have stored its mark just before it ended, so look again.
    const bool lost = !peer || (peer->watch.gone() && !peer->has_reached(mark));
    fences.push_back(lost ? PeerFence{mark.peer, 0, PeerFence::kLost} : mark);
  }
  return fences;
}

}  // namespace ipcrc
