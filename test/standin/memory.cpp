#include "memory.h"

#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <filesystem>

namespace standin {
namespace {

constexpr size_t kAddressBytes = size_t{32} << 40;

CUdeviceptr first_address() {
  static void* const start =
      ::mmap(nullptr, kAddressBytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  require(start != MAP_FAILED, CUDA_ERROR_OUT_OF_MEMORY);
  return address_of(start);
}

char* map_file(int file, size_t size) {
  void* bytes = ::mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  require(bytes != MAP_FAILED, CUDA_ERROR_OUT_OF_MEMORY);
  return static_cast<char*>(bytes);
}

bool allows(const Mapping& mapping, int device, Use use) {
  const int home = mapping.extent->device;
  if (mapping.classic) {
    return use == Use::kCopyFrom || use == Use::kCopyTo || device == home ||
           context_of(device).peers[home] || mapping.access[device];
  }
  const bool reads = use == Use::kRead || use == Use::kCopyFrom;
  return mapping.access[device] == CU_MEM_ACCESS_FLAGS_PROT_READWRITE ||
         (reads && mapping.access[device] == CU_MEM_ACCESS_FLAGS_PROT_READ);
}

}  // namespace

Extent::Extent(int device, size_t size) : device(context_of(device).device), size(size) {
  require(size <= gpu_bytes() - space().used_bytes[device], CUDA_ERROR_OUT_OF_MEMORY);
  file = ::memfd_create(uuid_text(visible_gpus()[device]).c_str(), MFD_CLOEXEC);
  require(file >= 0 && ::ftruncate(file, size) == 0, CUDA_ERROR_OUT_OF_MEMORY);
  bytes = map_file(file, size);
  space().used_bytes[device] += size;
}

Extent::Extent(int exported_file) {
  std::error_code ignored;
  const std::string name =
      std::filesystem::read_symlink("/proc/self/fd/" + std::to_string(exported_file), ignored);
  struct stat status;
  require(name.starts_with("/memfd:GPU-") && ::fstat(exported_file, &status) == 0);
  for (int index = 0; index < std::ssize(visible_gpus()); ++index) {
    if (name.find(uuid_text(visible_gpus()[index])) != name.npos) device = index;
  }
  require(device >= 0, CUDA_ERROR_INVALID_DEVICE);
  size = status.st_size;
  bytes = map_file(exported_file, size);
}

Extent::~Extent() {
  ::munmap(bytes, size);
  if (file < 0) return;
  ::close(file);
  space().used_bytes[device] -= size;
}

bool is_device_address(CUdeviceptr address) {
  return address - first_address() < kAddressBytes;
}

// The lowest that fit from `wanted` on, so freed addresses come back, as the driver's do.
CUdeviceptr reserve_addresses(size_t size, size_t alignment, CUdeviceptr wanted) {
  const auto aligned = [&](CUdeviceptr at) { return (at + alignment - 1) / alignment * alignment; };
  require(size < kAddressBytes, CUDA_ERROR_OUT_OF_MEMORY);
  CUdeviceptr start = aligned(is_device_address(wanted) ? wanted : first_address());
  for (const auto& [taken, span] : space().reserved) {
    if (start + size <= taken) break;
    start = std::max(start, aligned(taken + span.size));
  }
  require(is_device_address(start + size), CUDA_ERROR_OUT_OF_MEMORY);
  space().reserved[start] = {size};
  return start;
}

void touch(int device, Use use, CUdeviceptr start, size_t size,
           const std::function<void(char*, size_t, size_t)>& visit) {
  for (size_t offset = 0, piece; offset < size; offset += piece) {
    const CUdeviceptr at = start + offset;
    if (const auto* host = find_range(space().registered, at)) {
      piece = std::min<size_t>(size - offset, host->first + host->second.size - at);
      visit(reinterpret_cast<char*>(at), offset, piece);
      continue;
    }
    const auto* found = find_range(space().mapped, at);
    if (found == nullptr) fault("nothing is mapped there", at);
    const auto& [first, mapping] = *found;
    if (!allows(mapping, device, use)) fault("the device was not granted this access", at);
    piece = std::min<size_t>(size - offset, first + mapping.size - at);
    visit(mapping.extent->bytes + (at - first), offset, piece);
  }
}

extern "C" {

CUresult cuMemGetInfo(size_t* free, size_t* total) {
  return context_call([&] {
    *free = gpu_bytes() - space().used_bytes[current_device()];
    *total = gpu_bytes();
  });
}

CUresult cuMemGetAddressRange(CUdeviceptr* start, size_t* size, CUdeviceptr address) {
  return context_call([&] {
    current_device();
    const auto* found = find_range(space().mapped, address);
    require(found, CUDA_ERROR_NOT_FOUND);
    if (start) *start = found->first;
    if (size) *size = found->second.size;
  });
}

CUresult cuPointerGetAttribute(void* value, CUpointer_attribute attribute, CUdeviceptr address) {
  return call([&] {
    const auto* mapped = find_range(space().mapped, address);
    const auto* range = find_range(mapped ? space().reserved : space().registered, address);
    require(range);
    switch (attribute) {
      case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
        *static_cast<unsigned*>(value) = mapped ? CU_MEMORYTYPE_DEVICE : CU_MEMORYTYPE_HOST;
        return;
      case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL:
        *static_cast<int*>(value) = mapped ? mapped->second.extent->device : 0;
        return;
      case CU_POINTER_ATTRIBUTE_DEVICE_POINTER:
        *static_cast<CUdeviceptr*>(value) = address;
        return;
      case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR:
        *static_cast<CUdeviceptr*>(value) = range->first;
        return;
      case CU_POINTER_ATTRIBUTE_RANGE_SIZE:
        *static_cast<size_t*>(value) = range->second.size;
        return;
      default:
        throw CUDA_ERROR_NOT_SUPPORTED;
    }
  });
}

}  // extern "C"
}  // namespace standin
