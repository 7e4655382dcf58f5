// All that differs between the supported versions of PyTorch, 2.11 to 2.14.
#pragma once

#include <torch/headeronly/version.h>

#define IPCRC_TORCH_FROM(minor) (TORCH_VERSION_MAJOR == 2 && TORCH_VERSION_MINOR >= (minor))

// Virtual functions of CUDAAllocator that 2.11 lacks.
#define IPCRC_HAS_OOM_REJECTION IPCRC_TORCH_FROM(12)
#define IPCRC_HAS_CONTEXT_FOR_POINTER IPCRC_TORCH_FROM(12)
#define IPCRC_HAS_CAPTURE_MARKS IPCRC_TORCH_FROM(13)
#define IPCRC_HAS_ALLOCATE_WITH_ADDRESS IPCRC_TORCH_FROM(13)
#define IPCRC_HAS_MEMORY_ANNOTATIONS IPCRC_TORCH_FROM(14)

// Virtual functions of HostAllocator that 2.11 lacks.
#define IPCRC_HAS_PINNED_HISTORY IPCRC_TORCH_FROM(14)

// A cuBLAS handle can be had without its workspace, and an entry knows its size.
#define IPCRC_HAS_BARE_BLAS_HANDLE IPCRC_TORCH_FROM(12)
#define IPCRC_HAS_WORKSPACE_SIZES IPCRC_TORCH_FROM(13)

// Fields of its structs that 2.11 lacks.
#define IPCRC_HAS_PRIVATE_POOL_STATS IPCRC_TORCH_FROM(13)
#define IPCRC_HAS_PINNED_LIMITS IPCRC_TORCH_FROM(13)
