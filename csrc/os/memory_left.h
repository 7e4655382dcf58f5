// How much more memory this process can take. Linux answers too much with a kill, not an error.
#pragma once

#include <string>

#include "os/units.h"

namespace ipcrc {

// The tightest of the machine and each control group around the process. What can't be read sets no
// bound. `root` goes before /proc and /sys.
Capacity memory_left(const std::string& root = "");

}  // namespace ipcrc
