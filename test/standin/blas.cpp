// Enough of cuBLAS and cuBLASLt for PyTorch's products to run. A product computes nothing, but it
// writes over its workspace. The signatures are by hand, since the headers may not be installed.
#include "captures.h"
#include "copies.h"
#include "devices.h"
#include "memory.h"
#include "runtime.h"

namespace standin {
namespace {

constexpr int kBlasSuccess = 0, kBlasNotInitialised = 1, kBlasExecutionFailed = 13;

// One word in this many bytes is written: all of 32 MiB for each product would be slow.
constexpr size_t kScribbleStride = 64 << 10;
constexpr uint32_t kScribble = 0xb1a5b1a5;

struct Blas {
  CUstream stream = nullptr;
  void* workspace = nullptr;
  size_t workspace_bytes = 0;
  int math_mode = 0;
  int pointer_mode = 0;
};

int multiply(CUstream handle, void* workspace, size_t size) {
  const cudaError_t error = in_context([&] {
    return context_call([&] {
      const auto stream = stream_of(handle);
      launch(*stream, [=, device = stream->device] {
        for (size_t at = 0; at + sizeof(kScribble) <= size; at += kScribbleStride) {
          store(device, address_of(workspace) + at, bytes_of(kScribble));
        }
        return true;
      });
    });
  });
  return error == cudaSuccess ? kBlasSuccess : kBlasExecutionFailed;
}

}  // namespace

extern "C" {

// The real one allocates, so a capture can forbid it.
int cublasCreate_v2(Blas** blas) {
  if (in_context([] { return context_call(forbid_during_capture); })) return kBlasNotInitialised;
  return *blas = new Blas, kBlasSuccess;
}

int cublasDestroy_v2(Blas* blas) {
  return delete blas, kBlasSuccess;
}

// As documented, this also takes the handle's workspace away.
int cublasSetStream_v2(Blas* blas, CUstream stream) {
  return blas->stream = stream, blas->workspace_bytes = 0, kBlasSuccess;
}

int cublasSetWorkspace_v2(Blas* blas, void* workspace, size_t size) {
  return blas->workspace = workspace, blas->workspace_bytes = size, kBlasSuccess;
}

int cublasGetStream_v2(Blas* blas, CUstream* stream) {
  return *stream = blas->stream, kBlasSuccess;
}

int cublasSetMathMode(Blas* blas, int mode) {
  return blas->math_mode = mode, kBlasSuccess;
}

int cublasGetMathMode(Blas* blas, int* mode) {
  return *mode = blas->math_mode, kBlasSuccess;
}

int cublasSetPointerMode_v2(Blas* blas, int mode) {
  return blas->pointer_mode = mode, kBlasSuccess;
}

int cublasGetPointerMode_v2(Blas* blas, int* mode) {
  return *mode = blas->pointer_mode, kBlasSuccess;
}

int cublasSetSmCountTarget(Blas*, int) {
  return kBlasSuccess;
}

// The arguments after the handle are not read.
#define STANDIN_PRODUCT(name)                                              \
  int name(Blas* blas) {                                                   \
    return multiply(blas->stream, blas->workspace, blas->workspace_bytes); \
  }
STANDIN_PRODUCT(cublasSgemm_v2)
STANDIN_PRODUCT(cublasDgemm_v2)
STANDIN_PRODUCT(cublasSgemmEx)
STANDIN_PRODUCT(cublasGemmEx)
STANDIN_PRODUCT(cublasSgemv_v2)
STANDIN_PRODUCT(cublasDgemv_v2)
STANDIN_PRODUCT(cublasSdot_v2)
STANDIN_PRODUCT(cublasDdot_v2)
STANDIN_PRODUCT(cublasDotEx)
STANDIN_PRODUCT(cublasDgemmStridedBatched)
STANDIN_PRODUCT(cublasSgemmStridedBatched)
STANDIN_PRODUCT(cublasGemmStridedBatchedEx)
#undef STANDIN_PRODUCT

// cuBLASLt's descriptors need no driver, so the real library makes them.
int cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*, int, void*,
                                   int* found) {
  return *found = 1, kBlasSuccess;
}

int cublasLtMatmul(void*, void*, void*, void*, void*, void*, void*, void*, void*, void*, void*,
                   void*, void*, void* workspace, size_t size, CUstream stream) {
  return multiply(stream, workspace, size);
}

}  // extern "C"
}  // namespace standin
