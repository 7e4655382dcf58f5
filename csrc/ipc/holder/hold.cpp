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

void Hold::join_another(const Region* region, bool asleep) {
  std::vector<Membership>& others = extras().other_memberships;
  std::erase_if(others, [&](const Membership& one) { return one.region == region; });
  others.push_back({region, asleep});
}

std::vector<Membership*> Hold::memberships() {
  std::vector<Membership*> all;
  if (first_membership_.region != nullptr) all.push_back(&first_membership_);
  if (!extras_) return all;
  for (Membership& one : extras_->other_memberships) all.push_back(&one);
  return all;
}

const Membership& Hold::membership() const {
  if (!first_membership_.asleep || !extras_) return first_membership_;
  const auto awake = std::ranges::find(extras_->other_memberships, false, &Membership::asleep);
  return awake == extras_->other_memberships.end() ? first_membership_ : *awake;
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
