// GPU memory from CUDA's virtual memory calls. libcuda is loaded at first use.
#pragma once

#include <functional>

#include "driver/driver.h"

namespace ipcrc {

// These create no context. Drivers are never destroyed: no CUDA call may run at exit.

// Throws if this process sees no such GPU.
Driver& cuda_driver(int index);
// Null if this process sees no such GPU.
Driver* find_cuda_driver(const Uuid& uuid);

// Whether the process has the primary context of any GPU. It does not initialise CUDA.
bool has_cuda_context();
bool thread_has_cuda_context();
// False too until this library has used that context.
bool thread_has_primary_context(int index);
// For calls that Driver lacks. This one does create the GPU's context.
void in_cuda_context(int index, const std::function<void()>& action);

// CUDA itself has no current stream. Call this before any driver is used.
void set_current_stream_source(Streams::Current (*of_device)(int index));

}  // namespace ipcrc
