// Hears what the program says of `expandable_segments`, in its environment or at run time.
//
// PyTorch keeps only the value, in which a False that was never said looks the same. But it passes
// each string of settings to a hook, and ours goes in front of the one that it has.
#pragma once

#include "torch/compat/check.h"

namespace ipcrc {

extern Check settings_hook_check;

// From now on `heard` is called with each value that is said, and at once with the last one so far.
void follow_expandable_segments(void (*heard)(bool value));
// For the start of CUDA. A program may have set its environment since the import.
void read_expandable_segments_again();

}  // namespace ipcrc
