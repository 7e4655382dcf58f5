// The virtual functions that PyTorch's allocator interfaces have gained since 2.11.
//
// C++ can't declare an override only where the base has the function, so these go by version. A
// nightly that lies between versions is still safe: an override that its base lacks doesn't
// compile, and a virtual function that we don't know of fails a check in cuda_interfaces.cpp.
// Fields are detected instead, in cuda_fields.h.
#pragma once

#include <torch/headeronly/version.h>

#define IPCRC_TORCH_FROM(minor) (TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= (minor))

// In CUDAAllocator.
#define IPCRC_HAS_OOM_REJECTION IPCRC_TORCH_FROM(12)
#define IPCRC_HAS_CONTEXT_FOR_POINTER IPCRC_TORCH_FROM(12)
#define IPCRC_HAS_CAPTURE_NOTICES IPCRC_TORCH_FROM(13)
#define IPCRC_HAS_ALLOCATE_WITH_ADDRESS IPCRC_TORCH_FROM(13)
#define IPCRC_HAS_MEMORY_ANNOTATIONS IPCRC_TORCH_FROM(14)
#define IPCRC_HAS_CAPTURE_QUERY IPCRC_TORCH_FROM(16)
#define IPCRC_HAS_SEGMENT_RESTORE IPCRC_TORCH_FROM(16)

// In HostAllocator.
#define IPCRC_HAS_PINNED_HISTORY IPCRC_TORCH_FROM(14)
#define IPCRC_HAS_HOST_POOLS IPCRC_TORCH_FROM(16)

// In Allocator, the base of both.
#define IPCRC_HAS_ALLOCATION_STREAM IPCRC_TORCH_FROM(16)
