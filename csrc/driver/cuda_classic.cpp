#include "driver/cuda_classic.h"

#include <cuda_runtime_api.h>
#include <dlfcn.h>

#include <bit>
#include <deque>
#include <stdexcept>
#include <system_error>
#include <utility>

#include "os/timer_thread.h"

namespace ipcrc {
namespace {

// A close on an idle device takes far less.
constexpr Duration kCloseWait = std::chrono::milliseconds(100);

// Inside one of its regions, torch_memory_saver's preloaded cudaMalloc gives mapped memory, which
// it would unmap under our pools at its next pause.
cudaError_t malloc_outside_saver(void** start, size_t size) {
  static const auto is_inside =
      reinterpret_cast<bool (*)()>(::dlsym(RTLD_DEFAULT, "tms_get_interesting_region"));
  static const auto set_inside =
      reinterpret_cast<void (*)(bool)>(::dlsym(RTLD_DEFAULT, "tms_set_interesting_region"));
  const bool was_inside = is_inside != nullptr && set_inside != nullptr && is_inside();
  if (was_inside) set_inside(false);
  const cudaError_t result = cudaMalloc(start, size);
  if (was_inside) set_inside(true);
  return result;
}

void require_success(cudaError_t result, const char* action) {
  if (result == cudaSuccess) return;
  throw std::runtime_error(std::string("torch_ipcrc could not ") + action + ": " +
                           cudaGetErrorString(result));
}

// The calls go by their ordinary symbols, so that a preloaded hook sees them.
class CudaClassicCalls final : public ClassicCalls {
 public:
  CudaClassicCalls(int index, InContext in_context) : index_(index), in_context_(in_context) {}

  std::optional<Address> allocate(size_t size) override {
    void* start = nullptr;
    const cudaError_t result = call_on(index_, [&] { return malloc_outside_saver(&start, size); });
    if (result == cudaErrorMemoryAllocation) return std::nullopt;
    require_success(result, "allocate classic memory");
    return address_of(start);
  }

  ClassicHandle handle_of(Address start) override {
    cudaIpcMemHandle_t handle;
    require_success(
        call_on(index_, [&] { return cudaIpcGetMemHandle(&handle, pointer_at(start)); }),
        "get a handle of classic memory");
    return std::bit_cast<ClassicHandle>(handle);
  }

  Address open(const ClassicHandle& handle) override {
    // The driver may refuse an allocation while an earlier one at its owner's address is open.
    finish_closes(kNever);
    void* start = nullptr;
    const auto call = [&] {
      return cudaIpcOpenMemHandle(&start, std::bit_cast<cudaIpcMemHandle_t>(handle),
                                  cudaIpcMemLazyEnablePeerAccess);
    };
    require_success(call_on(index_, call), "open classic memory");
    return address_of(start);
  }

  // A free or a close fails only once the context is broken or gone, and the memory goes with it.
  void free(Address start) noexcept override {
    call_on(index_, [&] { return cudaFree(pointer_at(start)); });
  }

  // The caller may be the service thread, or hold a lock that it needs. A running kernel may wait
  // for a peer that waits for that thread, so the driver is called on another.
  void close(Address start) noexcept override {
    std::unique_lock lock(mutex_);
    const bool is_behind = !closing_.empty();
    closing_.push_back(start);
    lock.unlock();
    try {
      closer_.run_by(Clock::now());
    } catch (const std::system_error&) {
      close_all();
    }
    if (!is_behind) finish_closes(Clock::now() + kCloseWait);
  }

  void finish_closes(Time deadline) override {
    const auto finished = [this] { return closing_.empty(); };
    std::unique_lock lock(mutex_);
    if (deadline == kNever) return closed_.wait(lock, finished);
    closed_.wait_until(lock, deadline, finished);
  }

  void let_in(int peer_index) override {
    const cudaError_t result =
        call_on(peer_index, [&] { return cudaDeviceEnablePeerAccess(index_, 0); });
    if (result != cudaErrorPeerAccessAlreadyEnabled) require_success(result, "enable peer access");
  }

 private:
  Time close_all() {
    std::unique_lock lock(mutex_);
    if (std::exchange(is_closing_, true)) return kNever;
    for (; !closing_.empty(); closing_.pop_front()) {
      void* const start = pointer_at(closing_.front());
      lock.unlock();
      call_on(index_, [&] { return cudaIpcCloseMemHandle(start); });
      lock.lock();
    }
    is_closing_ = false;
    closed_.notify_all();
    return kNever;
  }

  // Returns the call's result. A failure is not left for the program's next check to find.
  cudaError_t call_on(int index, const std::function<cudaError_t()>& call) const {
    cudaError_t result = cudaSuccess;
    in_context_(index, [&] {
      if ((result = call()) != cudaSuccess) (void)cudaGetLastError();
    });
    return result;
  }

  const int index_;
  const InContext in_context_;

  LeafMutex mutex_;
  Condition closed_;
  // Each stays here until it is closed.
  std::deque<Address> closing_;
  bool is_closing_ = false;
  TimerThread closer_{"ipcrc-close", [this] { return close_all(); }};
};

}  // namespace

std::unique_ptr<ClassicCalls> make_cuda_classic_calls(int index, InContext in_context) {
  return std::make_unique<CudaClassicCalls>(index, in_context);
}

}  // namespace ipcrc
