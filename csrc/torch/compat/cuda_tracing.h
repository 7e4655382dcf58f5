// The hooks of PyTorch's CUDA sanitizer, which its own allocator calls too.
#pragma once

#include <c10/core/impl/GPUTrace.h>

#include "os/units.h"

namespace ipcrc {

inline bool is_sanitizer_active() {
  return c10::impl::GPUTrace::get_trace() != nullptr;
}

inline void tell_sanitizer(Address block, bool allocated) {
  const c10::impl::PyInterpreter* python = c10::impl::GPUTrace::get_trace();
  if (python == nullptr) return;
  allocated ? (*python)->trace_gpu_memory_allocation(c10::kCUDA, block)
            : (*python)->trace_gpu_memory_deallocation(c10::kCUDA, block);
}

}  // namespace ipcrc
