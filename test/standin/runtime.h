// What the runtime adds to a call of the driver. Their error codes have the same numbers.
#pragma once

#include <cuda_runtime_api.h>

#include "calls.h"

namespace standin {

// Starts the driver, runs the body, and keeps an error for cudaGetLastError.
cudaError_t runtime_call(const std::function<CUresult()>& body);

// The same, but a thread that has no context first gets that of its device.
cudaError_t in_context(const std::function<CUresult()>& body);

}  // namespace standin
