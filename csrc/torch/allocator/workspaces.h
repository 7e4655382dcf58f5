// Joins the workspaces of cublas/workspaces.h to PyTorch's tables, and to the ends of threads.
#pragma once

#include <c10/core/Allocator.h>

#include "cublas/workspaces.h"

namespace ipcrc {

// Returns false if this build of PyTorch hides its look-ups. No capture could then be kept from
// recording a workspace that is later given up, so all must be left to PyTorch.
bool watch_workspace_lookups();

// Null until the first is taken, and in a forked child.
Workspaces* workspaces_if_any();

bool is_autograd_thread(Workspaces::Thread thread);

// For the look-up, on the device's current stream.
c10::DataPtr take_workspace(c10::DeviceIndex device, size_t size);

// Before Python 3.13 a join() returns while its thread's destructors are yet to run. So each thread
// that takes a workspace calls `arrange`, to have end_threads_workspaces() called sooner.
void set_thread_end_hook(void (*arrange)());
void end_threads_workspaces() noexcept;

}  // namespace ipcrc
