// Locks on ranges of a file's bytes. They say something about a process to all that have the file,
// and the kernel takes them away when that process ends.
//
// The bytes are only numbers: they need not be in the file.
#pragma once

#include <optional>

#include "os/descriptor.h"
#include "os/units.h"

namespace ipcrc {

// A lock belongs to an open file, and lasts while any descriptor or mapping of that does. So a peer
// must be sent a new one. Empty if none can be had.
Descriptor reopen(const Descriptor& file);

// For a descriptor from a peer, which may be stopped before it has closed its own copy. If there is
// no new one to be had, that copy is soon closed too.
Descriptor make_own(Descriptor received);

class ByteLocks {
 public:
  enum class Mode { kShared, kExclusive };
  struct Lock {
    Range bytes;
    Mode mode;
  };

  explicit ByteLocks(Descriptor file) : file_(std::move(file)) {}

  const Descriptor& file() const { return file_; }

  // Replaces any of our own on these bytes. False if another's is in the way.
  bool try_lock(Range bytes, Mode mode = Mode::kShared) const;
  // The only call here that waits. False if a signal arrives first.
  bool lock_unless_interrupted(Range bytes, Mode mode) const;
  void unlock(Range bytes) const noexcept;
  // Any one of the others' locks that touches `bytes`.
  std::optional<Lock> find_other(Range bytes) const;
  // The least range that has all that others have locked of `bytes`. Empty if that is nothing.
  Range hull_of_others(Range bytes) const;

 private:
  const Descriptor file_;
};

}  // namespace ipcrc
