// step() comes before each action of the protocol that another process could observe: an access to
// shared records, a lock on a file, or a socket call. The tests stop or kill a process at each
// step. In the package it compiles to nothing.
#pragma once

namespace ipcrc {

#ifdef IPCRC_STEPS
inline void (*on_step)() = [] {};
inline void step() {
  on_step();
}
#else
inline void step() {}
#endif

}  // namespace ipcrc
