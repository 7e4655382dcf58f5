#include "torch/compat/cuda_stock.h"

#include <pthread.h>

#include "os/units.h"

namespace ipcrc {
namespace {

Check::Failure probe_stream_ids() {
  // Wrapping a handle doesn't touch it.
  constexpr Address kHandle = 0x7f0012345670;
  const c10::StreamId id =
      c10::cuda::getStreamFromExternal(static_cast<cudaStream_t>(pointer_at(kHandle)), 0).id();
  if (id == kHandle) return std::nullopt;
  return "the id of an external stream is not its address";
}

}  // namespace

constinit Check stream_ids_check{
    "the ids of CUDA streams",
    "every side stream is treated as one that the program may destroy, so its cuBLAS workspaces "
    "are reused later",
    &probe_stream_ids};

void put_in_charge(cca::CUDAAllocator& allocator) {
  cca::allocator.store(&allocator);
}

bool has_autograd_thread_name() {
  char name[16] = "";
  ::pthread_getname_np(::pthread_self(), name, sizeof(name));
  return std::string_view(name).starts_with("pt_autograd");
}

}  // namespace ipcrc
