// For what another thread or process does in its own time.
#pragma once

#include <thread>

#include "os/units.h"

namespace ipcrc {

template <class Condition>
bool eventually(Condition condition, Duration limit = std::chrono::seconds(20)) {
  const Time deadline = Clock::now() + limit;
  while (!condition()) {
    if (Clock::now() > deadline) return false;
    std::this_thread::sleep_for(std::chrono::microseconds(200));
  }
  return true;
}

// Whether it stays false for many turns of the background threads.
template <class Condition>
bool never(Condition condition) {
  return !eventually(condition, std::chrono::milliseconds(50));
}

}  // namespace ipcrc
