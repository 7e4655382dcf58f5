// Classic memory on a GPU, from CUDA's runtime.
#pragma once

#include <functional>
#include <memory>

#include "driver/classic_calls.h"

namespace ipcrc {

// Runs an action with that GPU's context current, and in the relaxed mode of capture.
using InContext = void (*)(int index, const std::function<void()>& action);

std::unique_ptr<ClassicCalls> make_cuda_classic_calls(int index, InContext in_context);

}  // namespace ipcrc
