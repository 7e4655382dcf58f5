// Look-ups in an ordered map of things that occupy ranges of addresses and don't overlap.
#pragma once

#include <iterator>

#include "os/units.h"

namespace ipcrc {

// `map` goes from first addresses to pointers with a range(). Returns the entry that holds
// `address`, or else the first one after it.
template <class Map>
auto first_reaching(Map& map, Address address) {
  const auto after = map.upper_bound(address);
  if (after == map.begin()) return after;
  const auto before = std::prev(after);
  return before->second->range().end() > address ? before : after;
}

// Calls `visit` with each pointer whose range overlaps `range`, from the lowest up.
template <class Map, class Visit>
void for_each_overlapping(Map& map, Range range, Visit visit) {
  auto entry = first_reaching(map, range.start);
  for (; entry != map.end() && entry->first < range.end(); ++entry) visit(entry->second);
}

}  // namespace ipcrc
