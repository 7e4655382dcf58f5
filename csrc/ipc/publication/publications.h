// All the publications that are open in this process. It answers under their names, and lets its
// streams go when a member that they wait for has died. Thread-safe.
#pragma once

#include <thread>

#include "ipc/publication/seating.h"
#include "ipc/transport/endpoint.h"
#include "os/timer_thread.h"

namespace ipcrc {

class Publications {
 public:
  // A turn that a thread has, or waits for.
  struct Claim {
    bool is_beside(const Claim& other) const { return id == other.id && thread == other.thread; }

    const uint64_t id;
    const bool writes;
    const std::thread::id thread = std::this_thread::get_id();
    // Whether it excludes others. It may be ended on any thread.
    std::atomic<bool> entered = false;
  };

  explicit Publications(Endpoint& endpoint);

  EventLoop& loop() const { return endpoint_.loop; }

  // Takes a seat.
  std::shared_ptr<Seating> add(std::unique_ptr<PublicationFile> file);
  void listen(const std::shared_ptr<Seating>& seating, const NameKey& key,
              std::vector<Socket> sockets);
  void stop_listening(const Seating* seating) noexcept;
  // Gives up the seat once its streams are done. It takes no more turns.
  void remove(const Seating& seating) noexcept;
  Packet answer(const Lookup& lookup);

  // Notes a claim until leave(), and returns whether its thread is reading already. Throws if that
  // would wait for itself.
  bool enter(const Claim& claim);
  // Returns whether its thread is still inside another turn with that publication.
  bool leave(const Claim& claim) noexcept;

  // Call this after making a stream wait.
  void watch();
  // Whether exiting now would make none of our writes lost.
  bool fences_passed();
  // The records of closed publications that a GPU still has attached, once there are many.
  std::vector<Seating::Attached> take_attached();
  // For the end of the process.
  void leave_names();
  void stop() { watcher_.stop(TimerThread::kPatienceAtExit); }

 private:
  struct Name;
  struct Member {
    std::shared_ptr<Seating> seating;
    std::shared_ptr<Name> name = nullptr;
    bool removed = false;
  };

  void greet(const std::weak_ptr<Seating>& seating, const Socket& listener);
  Time check_members();

  Endpoint& endpoint_;
  Mutex<LockRank::kPublications> mutex_;
  std::map<const Seating*, Member> members_;
  std::vector<const Claim*> claims_;
  std::vector<Seating::Attached> attached_;
  // It makes no driver call: the driver may be busy with a call that waits for the stream.
  TimerThread watcher_;
};

}  // namespace ipcrc
