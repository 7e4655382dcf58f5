#include "devices.h"

#include <algorithm>
#include <cstring>
#include <map>
#include <sstream>

#include "calls.h"

namespace standin {
namespace {

CUctx_st contexts[kGpus];
thread_local CUcontext current_context = nullptr;

// The list ends at the first entry that names no GPU. A UUID may be cut short.
std::vector<int> parse_visible_gpus() {
  const char* setting = std::getenv("CUDA_VISIBLE_DEVICES");
  std::istringstream entries(setting ? setting : "0,1");
  std::vector<int> gpus;
  for (std::string entry; std::getline(entries, entry, ',');) {
    const auto is_named = [&](int gpu) {
      return entry == std::to_string(gpu) ||
             (entry.size() > 5 && uuid_text(gpu).starts_with(entry));
    };
    int gpu = 0;
    while (gpu < kGpus && !is_named(gpu)) ++gpu;
    if (gpu == kGpus) break;
    if (std::ranges::count(gpus, gpu) > 0) return {};
    gpus.push_back(gpu);
  }
  return gpus;
}

int attribute_of(CUdevice_attribute attribute) {
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR:
      return 9;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT:
      return 132;
    case CU_DEVICE_ATTRIBUTE_WARP_SIZE:
      return 32;
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK:
      return 1024;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK:
      return 48 << 10;
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X:
      return INT32_MAX;
    case CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING:
    case CU_DEVICE_ATTRIBUTE_CAN_MAP_HOST_MEMORY:
    case CU_DEVICE_ATTRIBUTE_CAN_USE_64_BIT_STREAM_MEM_OPS:
    case CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM:
    case CU_DEVICE_ATTRIBUTE_HOST_REGISTER_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED:
      return 1;
    default:
      return 0;
  }
}

}  // namespace

const std::vector<int>& visible_gpus() {
  static const auto* const gpus = new std::vector(parse_visible_gpus());
  return *gpus;
}

CUctx_st& context_of(int device) {
  require(device >= 0 && device < std::ssize(visible_gpus()), CUDA_ERROR_INVALID_DEVICE);
  contexts[device].device = device;
  return contexts[device];
}

int current_device() {
  require(current_context != nullptr, CUDA_ERROR_INVALID_CONTEXT);
  return current_context->device;
}

extern "C" {

CUresult cuDriverGetVersion(int* version) {
  *version = CUDA_VERSION;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int* count) {
  return call([&] { *count = std::ssize(visible_gpus()); });
}

CUresult cuDeviceGet(CUdevice* device, int index) {
  return call([&] { *device = context_of(index).device; });
}

CUresult cuDeviceGetName(char* name, int size, CUdevice device) {
  return call([&] { context_of(device), std::snprintf(name, size, "%s", kGpuName); });
}

#undef cuDeviceGetUuid
CUresult cuDeviceGetUuid_v2(CUuuid* uuid, CUdevice device) {
  return call([&] {
    std::memset(uuid, uuid_byte(visible_gpus()[context_of(device).device]), sizeof(*uuid));
  });
}

CUresult cuDeviceGetUuid(CUuuid* uuid, CUdevice device) {
  return cuDeviceGetUuid_v2(uuid, device);
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  return call([&] { context_of(device), *value = attribute_of(attribute); });
}

CUresult cuDeviceCanAccessPeer(int* can, CUdevice device, CUdevice peer) {
  return call([&] { *can = &context_of(device) != &context_of(peer) && has_peer_access(); });
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  return call([&] { (*context = &context_of(device))->active = true; });
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* active) {
  return call([&] { *flags = 0, *active = context_of(device).active; });
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  return call([&] { *context = current_context; });
}

CUresult cuCtxSetCurrent(CUcontext context) {
  return call([&] { current_context = context; });
}

CUresult cuCtxGetDevice(CUdevice* device) {
  return call([&] { *device = current_device(); });
}

CUresult cuCtxEnablePeerAccess(CUcontext peer, unsigned) {
  return context_call([&] {
    require(has_peer_access(), CUDA_ERROR_PEER_ACCESS_UNSUPPORTED);
    require(peer->device != current_device(), CUDA_ERROR_INVALID_DEVICE);
    require(!current_context->peers[peer->device], CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED);
    current_context->peers.set(peer->device);
  });
}

}  // extern "C"
}  // namespace standin
