// NVML, a library of its own. PyTorch counts devices through it without starting CUDA, which keeps
// a later fork usable. It sees every GPU, whatever CUDA_VISIBLE_DEVICES says.
#include <cstdint>

#include "gpus.h"

namespace standin {
namespace {

constexpr int kNvmlSuccess = 0, kNvmlInvalidArgument = 2, kNvmlNotSupported = 3;

}  // namespace

extern "C" {

int nvmlInit() {
  return kNvmlSuccess;
}

int nvmlInit_v2() {
  return kNvmlSuccess;
}

int nvmlDeviceGetCount_v2(unsigned* count) {
  return *count = kGpus, kNvmlSuccess;
}

// A handle is the GPU's index and one more.
int nvmlDeviceGetHandleByIndex_v2(unsigned gpu, intptr_t* handle) {
  return *handle = gpu + 1, gpu < kGpus ? kNvmlSuccess : kNvmlInvalidArgument;
}

int nvmlDeviceGetUUID(intptr_t handle, char* text, unsigned size) {
  return std::snprintf(text, size, "%s", uuid_text(handle - 1).c_str()), kNvmlSuccess;
}

// Stock PyTorch asks these two for its out-of-memory message.
int nvmlDeviceGetHandleByPciBusId_v2(const char*, intptr_t* handle) {
  return *handle = 1, kNvmlSuccess;
}

int nvmlDeviceGetComputeRunningProcesses(intptr_t, unsigned* count, void*) {
  return *count = 0, kNvmlSuccess;
}

int nvmlDeviceGetComputeRunningProcesses_v3(intptr_t handle, unsigned* count, void* processes) {
  return nvmlDeviceGetComputeRunningProcesses(handle, count, processes);
}

// A state of zero says that there is no fabric.
int nvmlDeviceGetGpuFabricInfoV() {
  return kNvmlSuccess;
}

int nvmlDeviceGetNvLinkRemoteDeviceType() {
  return kNvmlNotSupported;
}

int nvmlDeviceGetNvLinkRemotePciInfo_v2() {
  return kNvmlNotSupported;
}

int nvmlSystemGetCudaDriverVersion_v2() {
  return kNvmlNotSupported;
}

}  // extern "C"
}  // namespace standin
