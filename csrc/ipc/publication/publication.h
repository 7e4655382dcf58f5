// One publication, as a process has it open: its holds, and its turns to read and write.
// Thread-safe. docs/publications.md has the promises.
//
// A turn is taken on the host, and excludes on the host. The work that it has queued may run later,
// so it leaves a fence, for which the streams of the next turns wait.
#pragma once

#include "ipc/holder/hold_ref.h"
#include "ipc/publication/publications.h"

namespace ipcrc {

class Publication : public std::enable_shared_from_this<Publication> {
 public:
  struct Contents {
    std::vector<std::unique_ptr<HoldRef>> refs;
    std::set<ResidencePtr> residences;
  };

  // One thread's time inside reading() or writing(). Without end(), a write is incomplete.
  class Turn {
   public:
    ~Turn();

    // The version that is being read, or that the write began with.
    uint64_t version() const { return version_; }
    // Throws IncompleteUpdate if what a reader has read turns out not to be whole.
    void end(bool succeeded);

   private:
    friend class Publication;
    Turn(std::shared_ptr<Publication> publication, bool writes);
    void leave(bool complete);

    const std::shared_ptr<Publication> publication_;
    Publications::Claim claim_;
    const bool nested_;
    bool left_ = false;
    // Whether a turn that began inside this one has lasted longer.
    bool outlived_ = false;
    uint64_t version_ = 0;
    std::vector<Stream> streams_;
  };

  Publication(Publications& all, std::unique_ptr<PublicationFile> file, Contents contents);
  ~Publication();

  // For the publisher, before anybody can attach: version 0 is what its streams have queued.
  void write_first_version();
  // From now on it answers under its name.
  void listen(const NameKey& key, std::vector<Socket> sockets);
  // Turns that have begun can still end.
  void close() noexcept;

  uint64_t version() const { return seating_->file().version(); }
  bool is_replaced() const { return records().replaced.load() != 0; }

  // These wait, and run the program's signal handlers meanwhile.
  std::unique_ptr<Turn> read(Time deadline);
  std::unique_ptr<Turn> write(Time deadline);
  // For a complete version after `version`, whose writer's streams are done.
  bool wait_newer(int64_t version, Time deadline);

 private:
  using Seat = PublicationFile::Seat;

  PublicationFile::Records& records() const { return seating_->file().records(); }
  template <class Done>
  bool wait(Time deadline, Done done);
  template <class Done>
  bool wait_while_open(Time deadline, Done done);
  // Returns whether it had to wait.
  template <class Done>
  bool wait_for_turn(Time deadline, Done done);
  bool try_to_read(bool nested);
  bool has_no_dying_writer();
  void require_open() const;
  void require_whole();
  uint64_t losses(uint64_t (Residence::*count)() const = &Residence::losses);
  void warn_of_overlapping_reads();
  std::vector<Stream> current_streams() const;
  void fence(Stream stream, std::optional<uint64_t> version);
  void hold_back(std::span<const Stream> streams, bool behind_all);

  Publications& all_;
  const std::shared_ptr<Seating> seating_;
  std::vector<Driver*> gpus_;
  // Relaxed: they order nothing.
  std::atomic<bool> closed_ = false, warned_ = false;
  // For the turns that end after the contents have gone.
  std::atomic<uint64_t> losses_at_close_ = 0;

  LeafMutex mutex_;
  Contents contents_;
  // Those on which a turn has ended with work queued.
  StreamSet used_streams_;
};

}  // namespace ipcrc
