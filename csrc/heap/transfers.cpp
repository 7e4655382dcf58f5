#include "heap/transfers.h"

#include <algorithm>
#include <ranges>
#include <set>

namespace ipcrc {
namespace {

bool continues(Range first, Range second) {
  return first.end() == second.start &&
         Arena::containing(first.start) == Arena::containing(second.start);
}

size_t length_of(auto stretch) {
  return stretch.back().range.end() - stretch.front().range.start;
}

}  // namespace

TransferSearch::TransferSearch(const Request& request, StreamPools& taker,
                               std::span<StreamPools* const> streams)
    : request_(request),
      size_(round_up(request.bytes, kBlockAlignment)),
      size_class_(taker.size_class_for(request)),
      taker_(taker) {
  std::vector<Pool::FreeExtent> free;
  for (StreamPools* owner : streams) {
    if (owner != &taker) owner->stamp_frees();
    owner->try_pool(request.pool.id, size_class_, [&](const Pool& pool) {
      if (!pool.traits().transfers) return;
      for (const auto& [start, hole] : pool.holes())
        pieces_.push_back({hole->range(), owner, true});
      if (owner == &taker) {
        return pool.for_each_free_block(kBlockAlignment, [&](const Block& block) {
          pieces_.push_back({block.range(), owner});
        });
      }
      free.clear();
      pool.list_free_extents(free);
      for (const auto& [block, extent] : free) {
        pieces_.push_back({extent->range(), owner, false, owner->last_use(pool, extent->range())});
      }
    });
  }
  std::ranges::sort(pieces_, {}, &Piece::range);
}

bool TransferSearch::has_offers(Epoch first, Epoch last) const {
  return std::ranges::any_of(pieces_, [&](const Piece& piece) {
    return !piece.is_hole && piece.owner != &taker_ && first <= piece.last_use &&
           piece.last_use <= last;
  });
}

// The neighbouring pieces that the taker could use as one block, from the shortest stretch on.
std::vector<TransferSearch::Stretch> TransferSearch::stretches(Epoch idle) const {
  std::vector<Stretch> all;
  for (const Piece& piece : pieces_) {
    if (piece.is_hole || piece.last_use > idle) continue;
    if (!all.empty() && continues(all.back().back().range, piece.range)) {
      all.back() = {all.back().data(), all.back().size() + 1};
    } else {
      all.emplace_back(&piece, 1);
    }
  }
  std::ranges::stable_sort(all, {}, &length_of<Stretch>);
  return all;
}

bool TransferSearch::take_stretch(Epoch idle) {
  for (Stretch stretch : stretches(idle)) {
    if (length_of(stretch) < size_) continue;
    // From the end that the taker has already, and otherwise from the front.
    const bool from_back = stretch.back().owner == &taker_ && stretch.front().owner != &taker_;
    while (stretch.size() > 1) {
      const Stretch less = stretch.subspan(from_back, stretch.size() - 1);
      if (length_of(less) < size_) break;
      stretch = less;
    }
    take({stretch.begin(), stretch.end()}, idle);
    return true;
  }
  return false;
}

// The longest stretch that holes would bring to the request's size, with that much of them.
std::vector<TransferSearch::Piece> TransferSearch::growing_stretch(Epoch idle) const {
  const std::vector<Stretch> all = stretches(idle);
  for (const Stretch stretch : all | std::views::reverse) {
    std::vector<Piece> pieces(stretch.begin(), stretch.end());
    const Address end = round_up(stretch.front().range.start + size_, PoolArena::kPage);
    for (const Piece& next : Stretch(&stretch.back() + 1, pieces_.data() + pieces_.size())) {
      if (!next.is_hole || !continues(pieces.back().range, next.range)) break;
      pieces.push_back(next);
      if (next.range.end() < end) continue;
      pieces.back().range.size = end - next.range.start;
      return pieces;
    }
  }
  return {};
}

void TransferSearch::gather(Epoch idle) {
  std::vector<Piece> wanted = growing_stretch(idle);
  const Address staying = wanted.empty() ? 0 : wanted.front().range.start;
  size_t found = 0;
  for (const Piece& piece : wanted) found += piece.is_hole ? 0 : piece.range.size;
  // In the order in which Growth moves them.
  const std::vector<Stretch> all = stretches(idle);
  for (const Stretch stretch : all | std::views::reverse) {
    if (stretch.front().range.start == staying) continue;
    for (const Piece& piece : stretch | std::views::reverse) {
      if (found >= size_) break;
      wanted.push_back(piece);
      found += piece.range.size;
    }
  }
  take(wanted, idle);
}

// An owner may have used a piece since it was listed, and then keeps it.
void TransferSearch::take(const std::vector<Piece>& pieces, Epoch idle) {
  std::map<StreamPools*, std::set<Range>> extents, holes;
  for (const Piece& piece : pieces) {
    if (piece.owner == &taker_) continue;
    extents[piece.owner];
    (piece.is_hole ? holes : extents)[piece.owner].insert(piece.range);
  }
  std::vector<StreamPools::Parcel> parcels;
  parcels.reserve(pieces.size());
  for (const auto& [owner, wanted] : extents) {
    owner->try_pool(request_.pool.id, size_class_, [&](Pool& pool) {
      std::vector<Pool::FreeExtent> free;
      pool.list_free_extents(free);
      for (const Pool::FreeExtent& one : free) {
        const Range range = one.extent->range();
        if (wanted.contains(range) && owner->last_use(pool, range) <= idle) {
          parcels.push_back(owner->give_up(one, request_.stack));
        }
      }
      for (const Range range : holes[owner]) {
        if (pool.give_up_hole(range)) parcels.push_back({range, nullptr});
      }
    });
  }
  taker_.take_over(request_.pool, size_class_, parcels, request_.stack);
}

void return_holes(std::span<StreamPools* const> streams) {
  std::map<Pool*, std::vector<StreamPools::Parcel>> by_first_pool;
  for (StreamPools* pools : streams) {
    pools->change_pools([&](Pool& pool) {
      std::vector<Range> holes;
      for (const auto& [start, hole] : pool.holes()) holes.push_back(hole->range());
      for (const Range hole : holes) {
        Pool& first = PoolArena::containing(hole.start)->first_pool();
        if (&first == &pool) continue;
        by_first_pool[&first].push_back({hole, nullptr});
        pool.give_up_hole(hole);
      }
    });
  }
  for (const auto& [first, parcels] : by_first_pool) {
    first->parent().take_over({first->id(), first->traits()}, first->size_class(), parcels,
                              nullptr);
  }
}

}  // namespace ipcrc
