// What the members of a publication share: one memory file with its records, its name and its
// ticket. docs/publications.md explains the protocol.
//
// A member writes only its own seat, on which it has a lock. Every access is sequentially
// consistent.
#pragma once

#include <set>
#include <span>

#include "driver/mapped_counters.h"
#include "ipc/wire/packets.h"
#include "os/byte_locks.h"
#include "os/process_watch.h"
#include "os/shared_event.h"
#include "os/step.h"

namespace ipcrc {

class PublicationFile {
 public:
  static constexpr uint32_t kSeats = 256;
  static constexpr size_t kLanes = 8;

  // Follows one stream of a member. The work before its `issued`-th fence is over once `done` has
  // that value.
  struct Lane {
    Word issued;
    // Written by the stream, or by a survivor once the member is gone.
    Word done;
    // The fence behind its last complete write, and the version that this made.
    Word write, version;
    // While it has a write pending, its writes of lower versions are over. The stream raises it.
    Word unfinished;
  };

  struct Seat {
    // That of its process, or 0 while the seat is free. The identity is written before it.
    Word name;
    ProcessWatch::Identity identity;
    // 0 once it has closed the publication, and stays only until its streams are done.
    Word is_open;
    // Its threads that are inside reading(), and those that wait for a turn.
    Word readers, waiting;
    Lane lanes[kLanes];
  };

  struct Records {
    // These never change.
    uint64_t id, nbytes, name_size, ticket_size, is_on_gpu;

    // Twice the version, plus 1 from the start of a write until one is complete.
    Word state;
    // One more than the last version whose writer has died before its streams were done.
    Word lost;
    // The losses of its extents, when it was last written.
    Word losses;
    // One more than the seat that is writing, or is waiting for the readers to leave; or 0.
    Word writer;
    // Set by whoever takes its name over.
    Word replaced;
    Word seats_used;
    SharedEvent event;
    Seat seats[kSeats];
  };
  static constexpr size_t kBytes = round_up(sizeof(Records), 64 * 1024);

  PublicationFile(std::string_view name, std::string_view ticket, size_t nbytes, bool is_on_gpu);
  // `file` is from for_peer().
  explicit PublicationFile(Descriptor file) : locks_(make_own(std::move(file))) {}

  Records& records() const {
    step();
    return *memory_->as<Records>();
  }
  const std::shared_ptr<const SharedMemory>& memory() const { return memory_; }
  const ByteLocks& locks() const { return locks_; }
  Descriptor for_peer() const;

  std::string name() const { return read(0, records().name_size); }
  std::string ticket() const { return read(records().name_size, records().ticket_size); }
  uint64_t version() const { return records().state.load() / 2; }
  std::span<Seat> seats() const;
  // Those that have it open, but for one that has this very object.
  std::vector<int64_t> pids() const;

 private:
  std::string read(size_t offset, size_t size) const;

  const ByteLocks locks_;
  const std::shared_ptr<const SharedMemory> memory_ =
      std::make_shared<SharedMemory>(locks_.file(), kBytes);
};

}  // namespace ipcrc
