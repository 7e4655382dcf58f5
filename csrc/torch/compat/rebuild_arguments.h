// The places of the arguments of torch.multiprocessing.reductions.rebuild_cuda_tensor.
//
// torch_ipcrc/_compat/ checks that function's signature, and sends no tensor this way if it
// differs.
#pragma once

namespace ipcrc {

enum RebuildArgument {
  kClass = 0,
  kSizes = 1,
  kStrides = 2,
  kOffset = 3,
  kDtype = 5,
  kDevice = 6,
  kHandle = 7,
  kRequiresGrad = 10,
  // PyTorch has the name of its reference counter here, and the counter's offset in the next.
  kDelivery = 11,
  kLazyBits = 12,
  kRebuildArguments = 15,
};

}  // namespace ipcrc
