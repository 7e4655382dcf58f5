// Redirects the calls that one of PyTorch's libraries makes to a function.
//
// A library calls what it exports or imports through a slot that the dynamic linker fills, so that
// a preloaded library can take the function over. We are loaded too late for that, and fill the
// slot ourselves.
#pragma once

namespace ipcrc {

// The slot through which the library that defines `function` calls it. Null if that library was
// linked to call it directly.
void** call_slot_of(void* function);
// The slot through which a loaded library calls a function, by their names. Null if there is none.
void** call_slot_in(const char* library, const char* symbol);
// Returns false if the system refuses.
bool make_writable(void** slot);

}  // namespace ipcrc
