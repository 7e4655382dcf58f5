#include "window/cuda_kernels.h"

#include <map>

#include "driver/cuda_api.h"
#include "os/mutex.h"

namespace ipcrc {
namespace {

// The driver compiles these, so that no nvcc is needed. window/channel.h explains them.
static_assert(offsetof(Channel, sent) == 0 && offsetof(Channel, taken) == 64 &&
              offsetof(Channel, waiting) == 72 && offsetof(Channel, abandoned) == 80 &&
              offsetof(Channel, wakeup) == 128 && offsetof(Channel, broken) == 192);
constexpr char kSignalKernels[] = R"(
.version 6.0
.target sm_50
.address_size 64

.visible .entry ipcrc_signal(.param .u64 address) {
  .reg .u64 channel, before;
  ld.param.u64 channel, [address];
  membar.sys;
  atom.global.add.u64 before, [channel], 1;
  membar.sys;
  st.volatile.global.u64 [channel + 128], 1;
  ret;
}

.visible .entry ipcrc_wait_signal(.param .u64 address) {
  .reg .u64 channel, turn, sent, broken;
  .reg .pred signalled, whole;
  ld.param.u64 channel, [address];
  atom.global.add.u64 turn, [channel + 64], 1;
again:
  ld.volatile.global.u64 sent, [channel];
  setp.gt.u64 signalled, sent, turn;
  @signalled bra passed;
  ld.volatile.global.u64 broken, [channel + 192];
  setp.eq.u64 whole, broken, 0;
  @whole bra again;
  membar.sys;
  ld.volatile.global.u64 sent, [channel];
  setp.gt.u64 signalled, sent, turn;
  @!signalled st.volatile.global.u64 [channel + 80], 1;
passed:
  st.volatile.global.u64 [channel + 72], 0;
  st.volatile.global.u64 [channel + 128], 0;
  membar.sys;
  ld.volatile.global.u64 sent, [channel];
  ld.volatile.global.u64 broken, [channel + 192];
  add.u64 turn, turn, 1;
  setp.gt.u64 signalled, sent, turn;
  setp.ne.or.u64 signalled, broken, 0, signalled;
  @signalled st.volatile.global.u64 [channel + 128], 1;
  ret;
}
)";

class CudaKernels final : public Kernels {
 public:
  CudaKernels() {
    // Or loading would break a capture.
    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    api_.cuThreadExchangeStreamCaptureMode(&mode);
    CUmodule module = nullptr;
    CUresult result = api_.cuModuleLoadData(&module, kSignalKernels);
    if (!result) result = api_.cuModuleGetFunction(&signal_, module, "ipcrc_signal");
    if (!result) result = api_.cuModuleGetFunction(&take_, module, "ipcrc_wait_signal");
    api_.cuThreadExchangeStreamCaptureMode(&mode);
    api_.check(result, "load its signal kernels");
  }

  void copy(StreamHandle stream, Address to, Range from) override {
    api_.check(api_.cuMemcpyAsync(to, from.start, from.size, static_cast<CUstream>(stream)),
               "queue a put");
  }
  void signal(StreamHandle stream, Address channel) override { launch(signal_, stream, channel); }
  void take(StreamHandle stream, Address channel) override { launch(take_, stream, channel); }

 private:
  void launch(CUfunction kernel, StreamHandle stream, Address channel) {
    void* arguments[] = {&channel};
    api_.check(api_.cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, static_cast<CUstream>(stream),
                                   arguments, nullptr),
               "queue a signal or a wait");
  }

  const CudaApi& api_ = *CudaApi::get();
  CUfunction signal_ = nullptr;
  CUfunction take_ = nullptr;
};

}  // namespace

Kernels& cuda_kernels(int device_index) {
  static LeafMutex mutex;
  static auto* const all = new std::map<int, CudaKernels>;
  std::lock_guard lock(mutex);
  return (*all)[device_index];
}

}  // namespace ipcrc
