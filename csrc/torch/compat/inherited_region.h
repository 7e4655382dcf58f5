// Hands a thread's region to the threads that run its backward passes.
//
// Autograd gives each of them a copy of the caller's at::ThreadLocalState. That has a private table
// of Python objects by name, in which an empty pointer of ours carries the region.
#pragma once

#include "heap/region.h"
#include "torch/compat/check.h"

namespace ipcrc {

extern Check inherited_region_check;

// Null for none. Neither needs the GIL.
void set_inherited_region(const Region* region);
const Region* inherited_region();

}  // namespace ipcrc
