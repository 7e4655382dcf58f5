// The few kernels of PyTorch that do their work here.
#pragma once

#include "streams.h"

namespace standin {

// What a launch of the kernel with this mangled name does. For most kernels that is nothing.
Command kernel_command(const char* name, void** arguments, int device);

}  // namespace standin
