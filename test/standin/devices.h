// Devices, and the primary context of each.
#pragma once

#include <cuda.h>

#include <bitset>
#include <vector>

#include "gpus.h"

struct CUctx_st {
  int device = 0;
  bool active = false;
  // The devices whose cuMemAlloc memory this one may touch, besides its own.
  std::bitset<standin::kGpus> peers;
};

namespace standin {

// The gpu behind each device. CUDA_VISIBLE_DEVICES is read at the first call.
const std::vector<int>& visible_gpus();

// These fail for a device that is not there, and on a thread that has no context.
CUctx_st& context_of(int device);
int current_device();

}  // namespace standin
