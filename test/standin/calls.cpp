#include "calls.h"

#include <pthread.h>
#include <signal.h>

#include <atomic>
#include <condition_variable>
#include <cstdio>
#include <mutex>
#include <thread>

#include "devices.h"

namespace standin {
namespace {

struct Monitor {
  std::mutex mutex;
  std::condition_variable_any changed;
  bool faulted = false;
};

enum class Phase { kNew, kInitialised, kForked };
// Read before the lock is taken, which a forked child may have inherited in use.
std::atomic<Phase> phase = Phase::kNew;

}  // namespace

CUresult call(const std::function<void()>& body) {
  if (phase != Phase::kInitialised) return CUDA_ERROR_NOT_INITIALIZED;
  const std::lock_guard lock(forever<Monitor>().mutex);
  try {
    body();
    return CUDA_SUCCESS;
  } catch (CUresult error) {
    return error;
  }
}

CUresult context_call(const std::function<void()>& body) {
  return call([&] {
    require(!has_faulted(), CUDA_ERROR_ILLEGAL_ADDRESS);
    body();
  });
}

void fault(const char* what, CUdeviceptr address) {
  std::fprintf(stderr, "stand-in CUDA: illegal address %#llx: %s\n", address, what);
  forever<Monitor>().faulted = true;
  wake_all();
  throw CUDA_ERROR_ILLEGAL_ADDRESS;
}

bool has_faulted() {
  return forever<Monitor>().faulted;
}

void wait_until(const std::function<bool()>& condition) {
  Monitor& monitor = forever<Monitor>();
  monitor.changed.wait(monitor.mutex, [&] { return monitor.faulted || condition(); });
  require(!monitor.faulted, CUDA_ERROR_ILLEGAL_ADDRESS);
}

void pause_for(Clock::duration time) {
  forever<Monitor>().changed.wait_for(forever<Monitor>().mutex, time);
}

void wake_all() {
  forever<Monitor>().changed.notify_all();
}

void start_thread(std::function<void()> body) {
  sigset_t all, before;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, &before);
  std::thread([body = std::move(body)] {
    pthread_setname_np(pthread_self(), "cuda-standin");
    body();
  }).detach();
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
}

extern "C" CUresult cuInit(unsigned) {
  if (phase == Phase::kForked) return CUDA_ERROR_NOT_INITIALIZED;
  if (visible_gpus().empty()) return CUDA_ERROR_NO_DEVICE;
  if (phase.exchange(Phase::kInitialised) == Phase::kNew) {
    pthread_atfork(nullptr, nullptr, [] { phase = Phase::kForked; });
  }
  return CUDA_SUCCESS;
}

}  // namespace standin
