// The table of every libcuda function that we call.
#pragma once

#include <cuda.h>

#include <cstdint>

namespace ipcrc {

// cuda.h defines some of these names as macros for a versioned one; the table follows it.
#define IPCRC_CUDA_FUNCTIONS(X)        \
  X(cuCtxGetCurrent)                   \
  X(cuCtxGetDevice)                    \
  X(cuCtxSetCurrent)                   \
  X(cuCtxSynchronize)                  \
  X(cuDeviceCanAccessPeer)             \
  X(cuDeviceGet)                       \
  X(cuDeviceGetAttribute)              \
  X(cuDeviceGetCount)                  \
  X(cuDevicePrimaryCtxRetain)          \
  X(cuEventCreate)                     \
  X(cuEventDestroy)                    \
  X(cuEventQuery)                      \
  X(cuEventRecord)                     \
  X(cuEventSynchronize)                \
  X(cuGetErrorString)                  \
  X(cuGraphRetainUserObject)           \
  X(cuInit)                            \
  X(cuLaunchKernel)                    \
  X(cuMemAddressFree)                  \
  X(cuMemAddressReserve)               \
  X(cuMemAlloc)                        \
  X(cuMemCreate)                       \
  X(cuMemExportToShareableHandle)      \
  X(cuMemFree)                         \
  X(cuMemGetAllocationGranularity)     \
  X(cuMemGetInfo)                      \
  X(cuMemHostGetDevicePointer)         \
  X(cuMemHostRegister)                 \
  X(cuMemHostUnregister)               \
  X(cuMemImportFromShareableHandle)    \
  X(cuMemMap)                          \
  X(cuMemRelease)                      \
  X(cuMemSetAccess)                    \
  X(cuMemUnmap)                        \
  X(cuMemcpyAsync)                     \
  X(cuModuleGetFunction)               \
  X(cuModuleGetGlobal)                 \
  X(cuModuleLoadData)                  \
  X(cuStreamCreate)                    \
  X(cuStreamDestroy)                   \
  X(cuStreamGetId)                     \
  X(cuStreamIsCapturing)               \
  X(cuStreamQuery)                     \
  X(cuStreamWaitEvent)                 \
  X(cuStreamWaitValue64)               \
  X(cuStreamWriteValue64)              \
  X(cuThreadExchangeStreamCaptureMode) \
  X(cuUserObjectCreate)

struct CudaApi {
#define IPCRC_DECLARE(name) decltype(&::name) name;
  IPCRC_CUDA_FUNCTIONS(IPCRC_DECLARE)
#undef IPCRC_DECLARE
  // The one form of this that every supported driver has. CUDA 13's header no longer declares it.
  CUresult (*cuStreamGetCaptureInfo_v2)(CUstream, CUstreamCaptureStatus*, cuuint64_t*, CUgraph*,
                                        const CUgraphNode**, size_t*);
  // The first form gives every MIG instance its GPU's UUID. Only CUDA 13's header picks this one.
  CUresult (*cuDeviceGetUuid_v2)(CUuuid*, CUdevice);
  // Only the second can list an edge that has data, of 8 bytes. It is null before driver 545.
  CUresult (*node_dependencies)(CUgraphNode, CUgraphNode*, size_t*);
  CUresult (*node_dependencies_with_data)(CUgraphNode, CUgraphNode*, uint64_t*, size_t*);
  // Null before driver 555.
  CUresult (*cuCtxRecordEvent)(CUcontext, CUevent);

  // Loads and initialises libcuda once. Null where there is no driver or no GPU.
  static const CudaApi* get();

  // Throws unless `result` is success, saying what could not be done.
  void check(CUresult result, const char* action) const;
};

// Null unless the process has loaded libcuda already. Unlike CudaApi::get(), it initialises
// nothing.
void* loaded_cuda_symbol(const char* name);

}  // namespace ipcrc
