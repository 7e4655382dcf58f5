// Addresses, sizes and times.
#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <string>

namespace ipcrc {

using Address = uintptr_t;

inline Address address_of(const void* pointer) {
  return reinterpret_cast<Address>(pointer);
}

inline void* pointer_at(Address address) {
  return reinterpret_cast<void*>(address);
}

inline constexpr size_t kMiB = size_t{1} << 20;
inline constexpr size_t kGiB = size_t{1} << 30;
inline constexpr size_t kHugePage = 2 * kMiB;

constexpr size_t round_up(size_t size, size_t multiple) {
  return (size + multiple - 1) / multiple * multiple;
}

struct Range {
  Address start = 0;
  size_t size = 0;

  Address end() const { return start + size; }
  // Safe for any values, a peer's included: nothing here can overflow.
  bool contains(Range other) const {
    return other.start >= start && other.size <= size && other.start - start <= size - other.size;
  }
  auto operator<=>(const Range&) const = default;
};

// Empty if they have nothing in common.
inline Range overlap(Range one, Range other) {
  const Address start = std::max(one.start, other.start), end = std::min(one.end(), other.end());
  return start < end ? Range{start, end - start} : Range{};
}

// The least range that has both. An empty one adds nothing.
inline Range hull(Range one, Range other) {
  if (one.size == 0 || other.size == 0) return one.size == 0 ? other : one;
  const Address start = std::min(one.start, other.start);
  return {start, std::max(one.end(), other.end()) - start};
}

// Of a device, or of the host.
struct Capacity {
  size_t free;
  size_t total;
};

using Clock = std::chrono::steady_clock;
using Time = Clock::time_point;
using Duration = Clock::duration;

inline constexpr Time kNever = Time::max();

// Since some fixed moment, to a few milliseconds. It takes a fraction of the time of Clock::now().
Duration coarse_time();

// Caps at some decades, so that infinity and a clock reading can be added.
Duration from_seconds(double seconds);
double to_seconds(Duration duration);

// "512 B", "1.50 MiB", "256 MiB".
std::string format_size(size_t bytes);

}  // namespace ipcrc
