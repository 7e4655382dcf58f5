// Hears when PyTorch makes a stream, wraps one of the program's, and waits for a device. It has no
// hook for any of these, so its calls are redirected: see cuda_call_slots.h.
#pragma once

#include "torch/compat/check.h"

namespace ipcrc {

extern Check stream_calls_check;

// Tells the runtime's StreamProgress of them from now on. Unless it is to `poll` and can hear of
// every stream, that follows none, and so goes by the waits alone.
void watch_stream_calls(bool poll);

}  // namespace ipcrc
