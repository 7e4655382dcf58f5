// Runs a function as a Python thread ends, before a join() of that thread returns.
#pragma once

#include <Python.h>

#include <atomic>

namespace ipcrc {

// Before Python 3.13, join() is woken from the thread state's `on_delete`, while the thread's C++
// destructors are yet to run. From 3.13 on that field is gone, and this does nothing.
//
// It is for the calling thread. Only a thread itself sets the field, so it needs no GIL.
template <void (*function)() noexcept, class State = PyThreadState>
void run_before_join() {
  if constexpr (requires(State state, void (*callback)(void*)) { state.on_delete = callback; }) {
    // The same for every thread that `threading` starts. Relaxed: it orders nothing.
    static std::atomic<void (*)(void*)> wake_joiners = nullptr;
    State* state = PyGILState_GetThisThreadState();
    if (state == nullptr || state->on_delete == nullptr) return;
    void (*known)(void*) = nullptr;
    wake_joiners.compare_exchange_strong(known, state->on_delete, std::memory_order_relaxed);
    // Somebody else's callback is left alone.
    if (state->on_delete != wake_joiners.load(std::memory_order_relaxed)) return;
    state->on_delete = [](void* data) {
      function();
      wake_joiners.load(std::memory_order_relaxed)(data);
    };
  }
}

}  // namespace ipcrc
