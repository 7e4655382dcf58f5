// Ties the end of a process's kernels to something that a peer can observe.
//
// The driver stops a process's kernels when its files of /dev/nvidia-uvm are released, which is not
// when the process exits: a forked child keeps them open. Two things deal with that. A child that
// runs our fork handler gives them up. For any other, the process puts a lock on those very files.
// Such a lock belongs to the open file, so it lasts exactly as long as some process keeps that,
// even a child that is older than the lock.
//
// Only CUDA opens that device, and only once it has started, after which no child can use it. The
// driver's other devices stay open in a child, since NVML uses them too. No child inherits a
// mapping of this one, and pinned memory is not mapped through it.
#pragma once

#include <cstdint>

#include "os/descriptor.h"

namespace ipcrc {

// For a child's fork handler, so async-signal-safe. Puts /dev/null in place of CUDA's descriptors,
// whose numbers the driver's library still has.
void leave_contexts_after_fork() noexcept;

// Locks CUDA's files under a name that no other process uses. Does nothing if CUDA has not started,
// or where devices take no locks (gVisor). Returns false if it ran out of descriptors.
bool lock_contexts(uint64_t name) noexcept;

// Looks at a peer's lock.
class ContextProbe {
 public:
  // A lock is seen only through the same device node, and each container may have its own. So a
  // process sends this to its peers. Empty if there is no driver.
  static Descriptor open_device();

  ContextProbe() = default;
  // `device` is from the peer's open_device(), and may be empty.
  ContextProbe(Descriptor device, uint64_t name);

  bool locked() const;

 private:
  bool has_device_ = false;
  // Empty if the node is the same as ours, which saves a descriptor for each peer.
  Descriptor device_;
  uint64_t name_ = 0;
};

}  // namespace ipcrc
