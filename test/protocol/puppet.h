// A real process with a node of its own, which does what it is told, and stops itself at a chosen
// step of the protocol.
#pragma once

#include <sys/types.h>

#include <optional>

#include "ipc/wire/message.h"
#include "os/descriptor.h"

namespace ipcrc {

// A message as plain bytes.
struct Letter {
  std::array<char, 160> handle = {}, delivery = {};
  size_t handle_size = 0, delivery_size = 0;
};

struct Command {
  enum Verb {
    kMake,      // allocates the one block, and writes `number` into it
    kSend,      // the block, or what it has open
    kFree,      // the block
    kOpen,      // the letter
    kDrop,      // what it has open
    kRead,      // answers with what is in that, or 0
    kCatchUp,   // retires what it can
    kScribble,  // the same, and then overwrites all free memory
    kRevoke,
    kAllocated,
    kImported,
    kStopServing,  // so that its steps no longer depend on timing
    kArm,          // stops after `number` more steps; 0 for never

    kSleep,
    kWake,
    kPublish,    // the block, under the name `number`
    kAttach,     // and answers 1, or 0 if the name `number` is free
    kWriteNext,  // the next version's number into both ends of the block, in a turn
    kReadWhole,  // in a turn. Answers with the version, if both ends have it
    kClose,
    kExtents,  // how many descriptors and mappings of extents it has
  };

  Verb verb;
  uint64_t number = 0;
  Letter letter = {};
  // If not 0, it stops at this step of the command.
  uint64_t stop_at = 0;
};

struct Answer {
  std::optional<ShareError::Kind> error;
  uint64_t number = 0;
  Letter letter = {};
};

class Puppet {
 public:
  // The caller has no other thread.
  Puppet();
  ~Puppet();

  bool alive() const { return pid_ != 0; }

  void begin(const Command& command);
  // Nothing if it has stopped. The answer then comes after resume().
  std::optional<Answer> await();
  // For a puppet that is not armed.
  Answer run(const Command& command);
  // Whether await() would not have to wait, after at most `patience`.
  bool has_answered(Duration patience);

  bool has_stopped();
  // It stops again after `steps`, unless that is 0.
  void resume(uint64_t steps = 0);
  void kill();

 private:
  pid_t pid_ = 0;
  Descriptor socket_;
  bool stopped_ = false;
  std::atomic<uint64_t>* steps_left_;
};

}  // namespace ipcrc
