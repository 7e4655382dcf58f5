// What every call into the stand-in goes through: one lock, and errors as exceptions.
#pragma once

#include <cuda.h>

#include <chrono>
#include <functional>

namespace standin {

using Clock = std::chrono::steady_clock;

// Ends the present call with this error, unless the condition holds.
inline void require(bool condition, CUresult error = CUDA_ERROR_INVALID_VALUE) {
  if (!condition) throw error;
}

// Runs the body under the lock that guards all state. Fails before cuInit, and in a forked child.
CUresult call(const std::function<void()>& body);

// The same for a call that a context serves: after a fault they all fail, for good.
CUresult context_call(const std::function<void()>& body);

// Says what went wrong on the device, and makes the illegal-address error stick.
void fault(const char* what, CUdeviceptr address);
bool has_faulted();

// These give up the lock while they wait. Whoever changes what a condition reads calls wake_all().
void wait_until(const std::function<bool()>& condition);
void pause_for(Clock::duration time);
void wake_all();

// Runs the body without the lock, on a new thread that takes none of the program's signals.
void start_thread(std::function<void()> body);

// State is never destroyed, since the program's own destructors call in at exit.
template <class T>
T& forever() {
  static T* const state = new T;
  return *state;
}

}  // namespace standin
