// Device addresses, and the host memory behind them. The addresses themselves are never readable,
// so the host faults on a device pointer as it does with a GPU.
#pragma once

#include <array>
#include <map>
#include <memory>

#include "calls.h"
#include "devices.h"

namespace standin {

constexpr size_t kPage = 2 << 20;

// One physical allocation: a memfd, whose name tells an importer which GPU it is on.
struct Extent {
  Extent(int device, size_t size);
  explicit Extent(int exported_file);
  Extent(const Extent&) = delete;
  ~Extent();

  int device = -1;
  size_t size;
  char* bytes;
  // An imported extent has none, and so can't be exported.
  int file = -1;
  bool exportable = false;
};

struct Mapping {
  size_t size;
  std::shared_ptr<Extent> extent;
  // From cuMemAlloc. Peer access opens such memory, and cuMemSetAccess the rest.
  bool classic = false;
  std::array<CUmemAccess_flags, kGpus> access{};
};

struct Span {
  size_t size;
};

// Each by its first address.
struct AddressSpace {
  std::map<CUdeviceptr, Span> reserved, registered;
  std::map<CUdeviceptr, Mapping> mapped;
  std::array<size_t, kGpus> used_bytes{};
};

inline AddressSpace& space() {
  return forever<AddressSpace>();
}

// The entry that contains the address, or null.
template <class Ranges>
Ranges::value_type* find_range(Ranges& ranges, CUdeviceptr address) {
  auto after = ranges.upper_bound(address);
  if (after == ranges.begin()) return nullptr;
  auto& entry = *std::prev(after);
  return address - entry.first < entry.second.size ? &entry : nullptr;
}

template <class Ranges>
bool overlaps(Ranges& ranges, CUdeviceptr start, size_t size) {
  return find_range(ranges, start) || ranges.lower_bound(start) != ranges.lower_bound(start + size);
}

inline CUdeviceptr address_of(const void* pointer) {
  return reinterpret_cast<CUdeviceptr>(pointer);
}

// True of a device address after it has been freed, too.
bool is_device_address(CUdeviceptr address);
CUdeviceptr reserve_addresses(size_t size, size_t alignment, CUdeviceptr wanted = 0);

// A copy reaches the classic memory of any device, since the driver would stage it on the host.
enum class Use { kRead, kWrite, kCopyFrom, kCopyTo };

// Visits the bytes behind a range, piece by piece, and faults where the device may not use them.
void touch(int device, Use use, CUdeviceptr start, size_t size,
           const std::function<void(char* bytes, size_t offset, size_t size)>& visit);

}  // namespace standin
