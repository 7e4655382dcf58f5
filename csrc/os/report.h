// Tells the user of a fault that no caller is waiting to hear of.
#pragma once

#include <cstdio>
#include <string>

namespace ipcrc {

inline void report(const std::string& text) noexcept {
  std::fprintf(stderr, "torch_ipcrc: %s\n", text.c_str());
}

}  // namespace ipcrc
