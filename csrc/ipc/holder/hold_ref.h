// One use of a received block, which keeps it open. A storage owns one.
#pragma once

#include "ipc/holder/holder.h"

namespace ipcrc {

class HoldRef {
 public:
  // Takes over one use of `hold`.
  HoldRef(Holder& holder, Hold& hold, Driver& driver, Range bytes)
      : holder_(holder), hold_(&hold), driver_(driver), bytes_(bytes) {}
  HoldRef(const HoldRef&) = delete;
  HoldRef& operator=(const HoldRef&) = delete;

  // This is a drop, which never waits for a device.
  ~HoldRef() {
    try {
      if (hold_) holder_.drop(*hold_, current_stream(driver_));
    } catch (...) {
      // The device is broken or going away. The block comes back when this process ends.
    }
  }

  // Ends a use that no kernel was part of, without fencing any stream.
  static void undo(std::unique_ptr<HoldRef> ref) {
    ref->holder_.undo(*std::exchange(ref->hold_, nullptr));
  }

  const Holder& holder() const { return holder_; }
  // The device that it was opened for.
  Driver& driver() const { return driver_; }
  Range bytes() const { return bytes_; }
  void record_stream(Stream stream) const { holder_.record_stream(bytes_.start, stream); }

  // One pointer that all uses of a block have in common. `release` is called for it when it is
  // replaced, or when the block is released. The caller keeps two threads from using it at once.
  void* note() const { return hold_->note.get(); }
  void set_note(void* note, void (*release)(void*)) const { hold_->note = Note(note, release); }
  // Says that the caller may cache its storage, and call Node::open_again() for later messages.
  void note_cached() const { holder_.note_cached_for(*hold_, driver_); }

  // Mappings of the block's extents that last as long as the result, whatever becomes of the block.
  // Empty for this process's own. `message` is the one that was opened.
  ImportList map_uncached(const Message& message, Duration timeout) const {
    return holder_.map_uncached(*hold_, message, Clock::now() + timeout);
  }

 private:
  Holder& holder_;
  Hold* hold_;
  Driver& driver_;
  const Range bytes_;
};

}  // namespace ipcrc
