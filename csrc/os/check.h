// The checked build, which asserts what the package's own build assumes. The tests use it: it is
// made with -DIPCRC_CHECKED.
#pragma once

#include <execinfo.h>
#include <unistd.h>

#include <cstdlib>
#include <iterator>

#include "os/report.h"

namespace ipcrc {

#ifdef IPCRC_CHECKED
inline constexpr bool kChecked = true;
#else
inline constexpr bool kChecked = false;
#endif

// For a checked build only. It aborts, since deleters and background threads swallow exceptions.
[[noreturn]] inline void fail_check(const std::string& fault) noexcept {
  report("check failed: " + fault);
  void* frames[32];
  ::backtrace_symbols_fd(frames, ::backtrace(frames, std::size(frames)), STDERR_FILENO);
  std::abort();
}

}  // namespace ipcrc
