// Lets Ctrl-C end a wait for a peer.
#pragma once

#include "os/units.h"

namespace ipcrc {

// `check` runs the program's signal handlers, and throws what they raise. It is called on the main
// thread only, with no lock of ours held.
void set_interrupt_check(void (*check)());
// Also throws in the child of a handler that forks, where no thread would end the wait.
void check_for_interrupt();

inline constexpr Duration kInterruptStep = std::chrono::milliseconds(20);

// For waits inside the allocator, whose callers hold locks under which no handler of the program's
// may run. Returns false if SIGINT arrives. Python raises it once the call has returned.
bool sleep_unless_interrupted(Duration duration);
// The same between two looks at what has been awaited since `began`: for longer as the wait goes
// on.
inline bool back_off_unless_interrupted(Time began) {
  using namespace std::chrono_literals;
  return sleep_unless_interrupted(std::clamp<Duration>((Clock::now() - began) / 8, 50us, 1ms));
}

}  // namespace ipcrc
