// Redirects the calls that one of PyTorch's libraries makes to a function of its own.
//
// A library calls what it exports through a slot that the dynamic linker fills, so that a preloaded
// library can take the function over. We are loaded too late for that, and fill the slot ourselves.
#pragma once

namespace ipcrc {

// The slot through which the library that defines `function` calls it. Null if that library was
// linked to call it directly.
void** call_slot_of(void* function);
// Returns false if the system refuses.
bool make_writable(void** slot);

}  // namespace ipcrc
