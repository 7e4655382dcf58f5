// Placement: the blocks of one stream, pool id and size class, over the extents mapped for them.
// It makes no decision about streams or sharing, and its caller holds the lock.
#pragma once

#include <deque>
#include <map>
#include <vector>

#include "heap/block_index.h"
#include "heap/free_lists.h"
#include "heap/pool_arena.h"
#include "heap/pool_id.h"
#include "memory/extent.h"

namespace ipcrc {

class StreamPools;

class Pool {
 public:
  // Where mapping `shortfall` more bytes at the start of `hole` gives a large enough free block.
  struct Site {
    Block* hole;
    size_t shortfall;
  };

  // An extent that lies wholly in `block`, which is free.
  struct FreeExtent {
    Block* block;
    const Extent* extent;
  };

  // An extent that is out of use, and whose addresses can't be mapped again yet.
  struct Departure {
    Block* block;
    std::shared_ptr<Extent> extent;
    // Whether its memory is in use at another address.
    bool moved = false;
  };

  // Keeps a small block of classic memory from pinning a huge segment. A free block of `size` or
  // more serves only such a request, whole, and only if less than `most_wasted` is left over.
  struct SplitLimit {
    size_t size = SIZE_MAX, most_wasted = 0;
  };
  static void set_split_limit_source(SplitLimit (*source)());

  Pool(StreamPools& parent, const PoolSpec& spec, SizeClass size_class)
      : parent_(parent), spec_(spec), size_class_(size_class) {}
  Pool(const Pool&) = delete;
  Pool& operator=(const Pool&) = delete;

  StreamPools& parent() const { return parent_; }
  PoolId id() const { return spec_.id; }
  // As they were when the pool was first used.
  const PoolTraits& traits() const { return spec_.traits; }
  SizeClass size_class() const { return size_class_; }
  // With the sleeping extents, which have no memory.
  size_t reserved() const { return reserved_; }
  size_t sleeping_bytes() const { return sleeping_bytes_; }
  // Whether it has nothing but holes.
  bool empty() const;
  size_t records() const { return records_.size(); }
  // The size of the free block that take_thoroughly() would carve from, or 0.
  size_t fit_for(size_t size) const;
  // Whether take() would find one, in a pool that is not classic.
  bool has_quick_fit(size_t size) const { return free_.find(size) != nullptr; }
  size_t largest_free() const { return free_.largest(); }
  const std::map<Address, std::shared_ptr<Extent>>& extents() const { return extents_; }

  // Each returns a live block, or null. It has exactly the size, unless the pool is classic or
  // splits nothing.
  Block* take(size_t size) {
    if (spec_.traits.classic) [[unlikely]] {
      return spares_best_fit(size) ? nullptr : take_classic(size);
    }
    return carve(free_.find(size), size);
  }
  Block* take_thoroughly(size_t size) {
    Block* block = spec_.traits.classic ? take_classic(size) : nullptr;
    return block ? block : carve(free_.find_thoroughly(size), size);
  }
  // Whether the split limit has a classic pool grow, though it has a block for `size`.
  bool spares_best_fit(size_t size) const;
  Block* take_registrable(size_t size);
  Block* take_at(Range range);
  // Frees a block and merges it with its free neighbours.
  void put_back(Block& block);

  // The live or dropped block that starts at `address`, in constant time.
  Block* find(Address address) const { return index_.find(address); }
  // The one that has `address` anywhere in it. Other addresses than its first take a search.
  Block* find_around(Address address) const;
  // The same for a block in any state, in time that grows with the pool.
  Block* block_around(Address address) const;

  // These reserve another arena if no hole will do, and give nothing if the addresses have run out.
  std::vector<Site> sites(Driver& driver, size_t size);
  Block* find_hole(Driver& driver, size_t size);
  // `extent` is mapped in `hole`. Returns what is left of the hole after it, if anything.
  Block* add_extent(Block& hole, std::shared_ptr<Extent> extent);
  // The same in two steps, so that the extent can be mapped without the lock. `range` lies in
  // `hole`.
  Block& start_arrival(Block& hole, Range range) { return cut_from_gap(holes_, hole, range); }
  // With no extent, the addresses are a hole again.
  void finish_arrival(Block& block, std::shared_ptr<Extent> extent);

  // For a classic pool, whose arenas come and go with their extents.
  void add_classic(std::shared_ptr<Extent> extent);
  // The caller then frees the memory, after which another pool may get the same addresses.
  void remove_classic(Block& departed) { remove_tiling(departed); }

  // How many extents touch the two ends of `range`.
  int neighbours(Range range) const;

  // Appends to `free`. The entries stay good through start_departure(), and no other change.
  void list_free_extents(std::vector<FreeExtent>& free) const;
  Departure start_departure(const FreeExtent& free);
  // Unmaps the extent, and makes its addresses a hole.
  static void finish_departure(Departure departure);

  // These pass addresses between pools that transfer. The first two give them up.
  void give_up(Block& departed) { make_elsewhere(departed); }
  // Returns false, and changes nothing, unless `range` lies in a hole.
  bool give_up_hole(Range range);
  // As start_arrival(), for addresses that another pool has given up.
  Block& take_over(Range range);
  const std::map<Address, Block*>& holes() const { return holes_; }

  // As list_free_extents(), for those under dormant blocks.
  void list_dormant_extents(std::vector<FreeExtent>& free) const;

  // These change only the records: the caller unmaps the extents afterwards, or has mapped them.
  void set_asleep(Extent& extent, bool asleep);
  // Call one of these after that. The first gives each awake block on a sleeping extent the state
  // `how`, unless it is shared, and appends those that are kept. The second wakes each block that
  // is on none.
  void put_blocks_to_sleep(Sleep how, std::vector<Range>& kept);
  void wake_blocks();

  // Calls `visit` with every block, holes included, arena by arena in the order of addresses.
  template <class Visit>
  void for_each_block(Visit visit) const {
    for_each_record([&](const Block& block) { visit(block); });
  }

  // The same for the free blocks, as FreeLists::for_each_from() picks them.
  template <class Visit>
  void for_each_free_block(size_t least, Visit visit) const {
    free_.for_each_from(least, [&](const Block& block) { visit(block); });
  }

  // Throws std::logic_error if the records contradict each other.
  void validate() const;

 private:
  // The blocks of one state that have no memory, by their addresses.
  using Gaps = std::map<Address, Block*>;

  // This pool's blocks in one arena, which another pool may have reserved.
  struct Tiling {
    std::shared_ptr<PoolArena> arena;
    // Merging keeps the lower record, so this never changes.
    Block* first;
  };

  template <class Visit>
  void for_each_record(Visit visit) const {
    for (const auto& [start, tiling] : arenas_) {
      for (Block* block = tiling.first; block != nullptr; block = block->after) visit(*block);
    }
  }

  Block* carve(Block* free, size_t size);
  Block* take_classic(size_t size);
  Block* take_from(Block& free, Range range);
  Block& cut_out(Block& free, Range range);
  Block& split(Block& block, size_t size);
  void absorb_next(Block& block);
  void make_free(Block& block);
  void make_dormant(Block& block);
  bool is_on_sleeping_extent(const Block& block) const;
  void list_extents_in(Block& block, std::vector<FreeExtent>& free) const;
  Block& cut_from_gap(Gaps& gaps, Block& gap, Range range);
  void make_gap(Gaps& gaps, Block::State state, Block& block);
  void make_hole(Block& block) { make_gap(holes_, Block::State::kHole, block); }
  void make_elsewhere(Block& block);
  Block& add_tiling(std::shared_ptr<PoolArena> arena);
  void remove_tiling(Block& whole);
  void keep_unused_record() {
    if (unused_records_ == nullptr) add_unused_record();
  }
  void add_unused_record();
  Block* add_arena(Driver& driver, size_t size);

  StreamPools& parent_;
  const PoolSpec spec_;
  const SizeClass size_class_;

  FreeLists free_;
  BlockIndex index_;
  Block* unused_records_ = nullptr;
  std::deque<Block> records_;

  size_t reserved_ = 0;
  size_t sleeping_bytes_ = 0;
  bool has_sleeping_blocks_ = false;
  Gaps holes_, elsewhere_;
  // That of the last one that it reserved.
  size_t arena_size_ = 0;
  // Declared before the extents, which must be unmapped first.
  std::map<Address, Tiling> arenas_;
  std::map<Address, std::shared_ptr<Extent>> extents_;
};

}  // namespace ipcrc
