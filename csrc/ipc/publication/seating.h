// This process's seat in a publication: the order between its streams and the other members', and
// the clearing of the seats of those that have died. Thread-safe.
#pragma once

#include <map>

#include "ipc/publication/file.h"

namespace ipcrc {

class Seating {
 public:
  using Lane = PublicationFile::Lane;
  using Seat = PublicationFile::Seat;

  // Records that a GPU can reach. Undoing that waits for the device, so it is left for later.
  struct Attached {
    std::shared_ptr<const SharedMemory> memory;
    Driver* driver = nullptr;
  };

  // Throws if every seat is taken.
  Seating(std::unique_ptr<PublicationFile> file, const Peer& self);
  ~Seating();

  const PublicationFile& file() const { return *file_; }
  uint32_t index() const { return index_; }
  Seat& seat() const { return file_->records().seats[index_]; }

  // Puts a fence behind what `stream` has queued, unless that is nothing. With a version, it is
  // that of a complete write. Returns whether it had to.
  bool fence(Stream stream, std::optional<uint64_t> version);
  // Holds `stream` back until the members' fences have passed: all, or those of writes. Returns
  // whether it had to.
  bool hold_back(Stream stream, bool behind_all);
  // The lowest version whose fences may have yet to pass, or INT64_MAX.
  int64_t oldest_unfinished_write() const;
  // Whether a member that has lost its seat has left such a fence.
  bool has_dying_writer() const;

  // Clears the seats of the members that are gone.
  void reap();
  // Whether our streams have fences to pass, or wait for some.
  bool is_busy();
  bool has_own_fences() const;
  // Only once it takes no more turns.
  Attached attached();

 private:
  // Needs `mutex_`.
  bool try_to_clear(uint32_t index);
  // Needs `queuing_mutex_`.
  Address address_for(Driver& driver, const Word& word);

  const std::unique_ptr<PublicationFile> file_;
  uint32_t index_ = 0;

  // Held across the driver's calls. Those can block until a dead member's seat is cleared, as when
  // a stream's queue is full, so clearing must never need this lock.
  Mutex<LockRank::kSeating> queuing_mutex_;
  // The stream that each lane follows while it has fences to pass.
  std::array<std::pair<Streams*, uint64_t>, PublicationFile::kLanes> followed_ = {};
  std::map<Driver*, Address> attachments_;

  Mutex<LockRank::kSeating> mutex_;
  std::map<const Word*, uint64_t> awaited_;
  // By the names of processes that have lost their seats, and may still have kernels running.
  std::map<uint64_t, ProcessWatch> dying_;
};

}  // namespace ipcrc
