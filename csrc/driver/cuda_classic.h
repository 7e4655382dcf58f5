// Classic memory on a GPU, from CUDA's runtime.
#pragma once

#include <memory>

#include "driver/classic_calls.h"

namespace ipcrc {

// It makes the GPU's context at its first call.
std::unique_ptr<ClassicCalls> make_cuda_classic_calls(int index);

}  // namespace ipcrc
