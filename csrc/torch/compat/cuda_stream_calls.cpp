#include "torch/compat/cuda_stream_calls.h"

#include <c10/cuda/CUDAStream.h>

#include "driver/cuda_driver.h"
#include "runtime/process.h"
#include "torch/compat/cuda_call_slots.h"

namespace ipcrc {
namespace {

Driver& current_driver() {
  return cuda_driver(c10::cuda::current_device());
}

// c10 makes only the streams of its pool, and never destroys them.
cudaError_t create_pool_stream(cudaStream_t* stream, unsigned flags, int priority) {
  const cudaError_t result = cudaStreamCreateWithPriority(stream, flags, priority);
  if (result == cudaSuccess) runtime().progress().follow({&current_driver(), *stream});
  return result;
}

c10::cuda::CUDAStream wrap_stream(cudaStream_t stream, c10::DeviceIndex device) {
  // Wrapping needs no GPU, and the index may be wrong.
  for (int index = 0; index < c10::cuda::device_count(); ++index) {
    if (device < 0 || index == device) runtime().progress().note_use({&cuda_driver(index), stream});
  }
  return c10::cuda::getStreamFromExternal(stream, device);
}

cudaError_t synchronize_device() {
  Runtime* made = find_runtime();
  if (made) std::ranges::for_each(made->all_heaps(), &Heap::stamp_before_wait);
  const Epoch ended = made ? made->progress().end_epoch() : 0;
  const cudaError_t result = cudaDeviceSynchronize();
  // It waits only for the thread's context, and the program may have one of its own.
  if (made && result == cudaSuccess && thread_has_primary_context(current_driver().index())) {
    made->progress().note_synchronized(current_driver(), ended);
  }
  return result;
}

struct Slots {
  static constexpr const char* kWrap = "_ZN3c104cuda21getStreamFromExternalEP11CUstream_sta";

  void** synchronize = call_slot_in("libc10_cuda.so", "cudaDeviceSynchronize");
  void** create = call_slot_in("libc10_cuda.so", "cudaStreamCreateWithPriority");
  void** wrap_in_python = call_slot_in("libtorch_python.so", kWrap);
  void** wrap_in_aten = call_slot_in("libtorch_cuda.so", kWrap);

  std::array<void**, 4> all() const { return {synchronize, create, wrap_in_python, wrap_in_aten}; }
};

const Slots& slots() {
  static const Slots found;
  return found;
}

Check::Failure probe_stream_calls() {
  if (std::ranges::count(slots().all(), nullptr) == 0) return std::nullopt;
  return "PyTorch's libraries don't make those calls through the dynamic linker";
}

}  // namespace

constinit Check stream_calls_check{
    "the calls that make streams and wait for the device",
    "idle memory passes between streams only through empty_cache(), or when the GPU is full",
    &probe_stream_calls};

void watch_stream_calls(bool poll) {
  if (!stream_calls_check.passes()) return;
  if (!std::ranges::all_of(slots().all(), &make_writable)) {
    return stream_calls_check.fail(
        "the system refuses to let the dynamic linker's slots be written");
  }
  *slots().synchronize = reinterpret_cast<void*>(&synchronize_device);
  // With a context, PyTorch may have made streams already.
  if (!poll || has_cuda_context()) return;
  *slots().wrap_in_python = *slots().wrap_in_aten = reinterpret_cast<void*>(&wrap_stream);
  *slots().create = reinterpret_cast<void*>(&create_pool_stream);
}

}  // namespace ipcrc
