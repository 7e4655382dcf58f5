// What a CPU storage on our memory owns.
//
// A forked child, its *heir*, maps the same pages, and has no hold of its own on them. So what is
// dropped here is kept for as long as an heir may still use it.
#pragma once

#include "ipc/holder/hold_ref.h"

namespace ipcrc {

struct HostData;

// Each takes over its argument: a block of the host heap, or a received one.
HostData* make_host_data(Address block);
HostData* make_host_data(std::unique_ptr<HoldRef> ref);
void drop_host_data(HostData* data) noexcept;
// Whether it was made in a process that this one was forked from.
bool is_inherited(const HostData& data);
// The newest extent that a living heir has mapped, or 0. It would not follow one into sleep.
ExtentId newest_extent_of_heirs();

}  // namespace ipcrc
