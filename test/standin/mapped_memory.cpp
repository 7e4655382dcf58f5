// The virtual-memory calls. They need no context, make none, and wait for no stream.
#include <fcntl.h>

#include "memory.h"

namespace standin {
namespace {

using Handle = CUmemGenericAllocationHandle;
constexpr auto kDescriptor = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

struct Handles {
  std::map<Handle, std::shared_ptr<Extent>> extents;
  Handle last = 0;
};

Handle new_handle(std::shared_ptr<Extent> extent) {
  Handles& handles = forever<Handles>();
  handles.extents[++handles.last] = std::move(extent);
  return handles.last;
}

const std::shared_ptr<Extent>& extent_of(Handle handle) {
  require(forever<Handles>().extents.contains(handle));
  return forever<Handles>().extents[handle];
}

// The first address of each mapping in a range, which they must fill exactly.
std::vector<CUdeviceptr> whole_mappings(CUdeviceptr start, size_t size) {
  std::vector<CUdeviceptr> starts;
  CUdeviceptr at = start;
  for (; at < start + size; at += space().mapped[at].size) {
    require(space().mapped.contains(at) && !space().mapped[at].classic);
    starts.push_back(at);
  }
  require(size > 0 && at == start + size);
  return starts;
}

}  // namespace

extern "C" {

CUresult cuMemGetAllocationGranularity(size_t* size, const CUmemAllocationProp*,
                                       CUmemAllocationGranularity_flags) {
  return call([&] { *size = kPage; });
}

CUresult cuMemAddressReserve(CUdeviceptr* start, size_t size, size_t alignment, CUdeviceptr wanted,
                             unsigned long long) {
  return call([&] {
    require(size > 0 && size % kPage == 0 && (alignment & (alignment - 1)) == 0);
    *start = reserve_addresses(size, std::max(alignment, kPage), wanted);
  });
}

CUresult cuMemAddressFree(CUdeviceptr start, size_t size) {
  return call([&] {
    require(space().reserved.contains(start) && space().reserved[start].size == size);
    require(!overlaps(space().mapped, start, size));
    space().reserved.erase(start);
  });
}

CUresult cuMemCreate(Handle* handle, size_t size, const CUmemAllocationProp* kind,
                     unsigned long long) {
  return call([&] {
    require(size > 0 && size % kPage == 0);
    require(kind->location.type == CU_MEM_LOCATION_TYPE_DEVICE &&
                (kind->requestedHandleTypes & ~kDescriptor) == 0,
            CUDA_ERROR_NOT_SUPPORTED);
    const auto extent = std::make_shared<Extent>(kind->location.id, size);
    extent->exportable = kind->requestedHandleTypes == kDescriptor;
    *handle = new_handle(extent);
  });
}

CUresult cuMemRelease(Handle handle) {
  return call([&] { require(forever<Handles>().extents.erase(handle)); });
}

CUresult cuMemExportToShareableHandle(void* file, Handle handle, CUmemAllocationHandleType type,
                                      unsigned long long) {
  return call([&] {
    require(type == kDescriptor && extent_of(handle)->exportable);
    const int copy = ::fcntl(extent_of(handle)->file, F_DUPFD_CLOEXEC, 0);
    require(copy >= 0, CUDA_ERROR_OPERATING_SYSTEM);
    *static_cast<int*>(file) = copy;
  });
}

CUresult cuMemImportFromShareableHandle(Handle* handle, void* file,
                                        CUmemAllocationHandleType type) {
  return call([&] {
    require(type == kDescriptor, CUDA_ERROR_NOT_SUPPORTED);
    *handle = new_handle(std::make_shared<Extent>(static_cast<int>(address_of(file))));
  });
}

CUresult cuMemMap(CUdeviceptr start, size_t size, size_t offset, Handle handle,
                  unsigned long long) {
  return call([&] {
    require(offset == 0 && size == extent_of(handle)->size, CUDA_ERROR_NOT_SUPPORTED);
    const auto* reserved = find_range(space().reserved, start);
    require(reserved && start + size <= reserved->first + reserved->second.size);
    require(start % kPage == 0 && !overlaps(space().mapped, start, size));
    space().mapped[start] = {size, extent_of(handle)};
  });
}

CUresult cuMemUnmap(CUdeviceptr start, size_t size) {
  return call([&] {
    for (CUdeviceptr at : whole_mappings(start, size)) space().mapped.erase(at);
  });
}

CUresult cuMemSetAccess(CUdeviceptr start, size_t size, const CUmemAccessDesc* grants,
                        size_t count) {
  return call([&] {
    for (CUdeviceptr at : whole_mappings(start, size)) {
      Mapping& mapping = space().mapped[at];
      for (const CUmemAccessDesc* grant = grants; grant != grants + count; ++grant) {
        const int device = context_of(grant->location.id).device;
        require(device == mapping.extent->device || has_peer_access(), CUDA_ERROR_INVALID_DEVICE);
        mapping.access[device] = grant->flags;
      }
    }
  });
}

}  // extern "C"
}  // namespace standin
