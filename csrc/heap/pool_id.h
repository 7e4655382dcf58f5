// What tells the pools of one stream apart.
#pragma once

#include <cstdint>
#include <utility>

#include "driver/units.h"

namespace ipcrc {

// Names the private pool of a graph or a MemPool. It has the form of PyTorch's MempoolId_t.
using PoolId = std::pair<unsigned long long, unsigned long long>;
inline constexpr PoolId kDefaultPool{0, 0};

// Small blocks are kept apart, or a long-lived one would pin a large extent. The line is where
// PyTorch's statistics draw it.
enum class SizeClass : uint8_t { kSmall, kLarge };

constexpr SizeClass size_class_of(size_t size) {
  return size <= kMiB ? SizeClass::kSmall : SizeClass::kLarge;
}

}  // namespace ipcrc
