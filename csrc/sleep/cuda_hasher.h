#pragma once

#include "driver/driver.h"
#include "sleep/hasher.h"

namespace ipcrc {

// One that hashes a GPU's memory there, at the speed of that memory. It must last as long as the
// process. Throws if its kernel can't be loaded, as when the GPU is full.
std::unique_ptr<Hasher> make_cuda_hasher(Driver& gpu);

}  // namespace ipcrc
