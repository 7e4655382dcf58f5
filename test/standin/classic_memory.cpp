// What cudaMalloc gives, and the handles by which other processes open it.
#include "captures.h"
#include "exported_file.h"
#include "memory.h"

namespace standin {
namespace {

CUdeviceptr map_classic(const std::shared_ptr<Extent>& extent) {
  const CUdeviceptr start = reserve_addresses(extent->size, kPage);
  Mapping& mapping = space().mapped[start] = {extent->size, extent, true};
  mapping.access[current_device()] = CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
  return start;
}

void unmap_classic(CUdeviceptr start) {
  require(space().mapped.contains(start) && space().mapped[start].classic);
  wait_for_device(space().mapped[start].extent->device);
  space().mapped.erase(start);
  space().reserved.erase(start);
}

}  // namespace

extern "C" {

CUresult cuMemAlloc(CUdeviceptr* start, size_t size) {
  return context_call([&] {
    const int device = current_device();
    forbid_during_capture();
    require(size > 0);
    *start = map_classic(std::make_shared<Extent>(device, size));
  });
}

CUresult cuMemFree(CUdeviceptr start) {
  return context_call([&] {
    current_device();
    forbid_during_capture();
    if (start != 0) unmap_classic(start);
  });
}

CUresult cuIpcGetMemHandle(CUipcMemHandle* handle, CUdeviceptr address) {
  return context_call([&] {
    const auto* found = find_range(space().mapped, address);
    require(found && found->second.classic && found->second.extent->file >= 0);
    name_file(handle->reserved, found->second.extent->file);
  });
}

CUresult cuIpcOpenMemHandle(CUdeviceptr* start, CUipcMemHandle handle, unsigned) {
  return context_call([&] {
    current_device();
    *start = map_classic(std::make_shared<Extent>(ExportedFile(handle.reserved).file));
  });
}

CUresult cuIpcCloseMemHandle(CUdeviceptr start) {
  return context_call([&] { unmap_classic(start); });
}

}  // extern "C"
}  // namespace standin
