#include "share/hold.h"

namespace ipcrc {

Hold::Extras& Hold::extras() {
  if (!extras_) extras_ = std::make_unique<Extras>();
  return *extras_;
}

void Hold::map(Cover cover) {
  if (cover.size() > 1) extras().higher.assign(cover.begin() + 1, cover.end());
  if (!cover.empty()) lowest_ = std::move(cover[0]);
  address_ = lowest_ ? lowest_->to_local(owners_range.start) : owners_range.start;
}

Cover Hold::cover() const {
  Cover cover;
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

void Hold::add_stream(Stream stream) {
  if (stream != first_stream_) extras().other_streams.add(stream);
}

void Hold::add_awaited(Awaited awaited) {
  std::erase_if(extras().awaited, [&](const Awaited& earlier) {
    const auto& [peer, mark] = earlier;
    return peer->has_reached(mark) ||
           (peer == awaited.first && mark.counter == awaited.second.counter &&
            mark.value <= awaited.second.value);
  });
  extras_->awaited.push_back(std::move(awaited));
}

std::vector<PeerMark> Hold::still_awaited() const {
  std::vector<PeerMark> marks;
  if (!extras_) return marks;
  for (const auto& [peer, mark] : extras_->awaited) {
    if (!peer->has_reached(mark) && !peer->watch.gone()) marks.push_back(mark);
  }
  return marks;
}

}  // namespace ipcrc
