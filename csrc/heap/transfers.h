// Passes idle extents from other streams' pools to one that would have to grow.
//
// An extent keeps its addresses, so a transfer changes only records, and neighbours that it brings
// together make one free block. Only if no stretch of them is long enough does it gather scattered
// ones, for Growth to move.
#pragma once

#include "heap/stream_pools.h"

namespace ipcrc {

// One request's search. Its caller holds Heap::lock_extents(), and no stream's lock.
class TransferSearch {
 public:
  // `streams` are those of the request's region, with `taker` among them.
  TransferSearch(const Request& request, StreamPools& taker, std::span<StreamPools* const> streams);

  // Whether other streams have wholly free extents that were last used in these epochs.
  bool has_offers(Epoch first = 0, Epoch last = kLastEpoch - 1) const;

  // These take only what was last used in epoch `idle` or before.

  // Returns false, and takes nothing, unless that gives the request a block.
  bool take_stretch(Epoch idle);
  // After that has failed: takes the longest stretch that has room to grow, with that room.
  void extend(Epoch idle) { take(growing_stretch(idle), idle); }
  // The same, and scattered extents to fill the room.
  void gather(Epoch idle);

 private:
  // A free block of the taker's, a wholly free extent of another stream's, or a hole.
  struct Piece {
    Range range;
    StreamPools* owner;
    bool is_hole = false;
    Epoch last_use = 0;
  };
  using Stretch = std::span<const Piece>;

  std::vector<Stretch> stretches(Epoch idle) const;
  std::vector<Piece> growing_stretch(Epoch idle) const;
  void take(const std::vector<Piece>& pieces, Epoch idle);

  const Request& request_;
  const size_t size_;
  const SizeClass size_class_;
  StreamPools& taker_;
  // In the order of their addresses.
  std::vector<Piece> pieces_;
};

// Gives each hole back to the pool that reserved it, so that holes merge again.
void return_holes(std::span<StreamPools* const> streams);

}  // namespace ipcrc
