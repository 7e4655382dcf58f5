// A keyed hash that shows whether memory still has the contents that were backed up.
//
// It is NH (Black, Halevi, Krawczyk, Krovetz and Rogaway, "UMAC", 1999) on 64-bit words, taken
// twice with the key shifted by one pair of words. For a random key, two different parts of one
// length have the same digest with a chance of at most 2^-128. A sleep compares far fewer than 2^64
// parts, so it misses a change with a chance below 2^-64. The key never leaves the process.
#pragma once

#include <array>
#include <span>
#include <vector>

#include "os/units.h"

namespace ipcrc {

// The two sums, each with its low word first.
using Digest = std::array<uint64_t, 4>;

// Not thread-safe.
class Hasher {
 public:
  static constexpr size_t kLargestPart = kMiB;

  Hasher();
  virtual ~Hasher() = default;

  // Each part's address and size are multiples of 16. No queued work may write to it. This class
  // reads them on the host.
  virtual std::vector<Digest> digests_of(std::span<const Range> parts);

 protected:
  std::span<const uint64_t> key() const { return key_; }

 private:
  std::vector<uint64_t> key_;
};

}  // namespace ipcrc
