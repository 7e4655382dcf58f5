// Streams as queues. A command runs as soon as nothing is in its way, so the device is infinitely
// fast unless a test holds a stream back.
#pragma once

#include <deque>
#include <map>
#include <memory>

#include "calls.h"

namespace standin {

// Is called under the lock, again and again, until it says that it has finished.
using Command = std::function<bool()>;

struct Capture;

// How many nodes of each stream, by its id, come before some point of a capture.
using Ancestors = std::map<uint64_t, size_t>;

struct Stream : std::enable_shared_from_this<Stream> {
  struct Entry {
    Command command;
    bool takes_room;
  };

  int device = 0;
  uint64_t id = 0;
  int priority = 0;
  bool legacy = false;
  // It waits for the legacy default stream, and that for it.
  bool blocking = false;
  std::deque<Entry> queue;
  size_t room_taken = 0;
  uint64_t finished = 0;
  std::shared_ptr<Capture> capture;
  Ancestors ancestors;
};

// A default stream is that of the thread's context.
std::shared_ptr<Stream> stream_of(CUstream handle);

// Queues a command, or adds it to the stream's capture. Blocks while the queue is full.
void launch(Stream& stream, Command command);

// Queues a command that takes no room, as an event's does.
void enqueue(Stream& stream, Command command);

// A command that finishes when all that is now in the stream has.
Command end_of(Stream& stream);

// The same for all the streams of a device.
Command end_of_device(int device);

void wait_for(const Command& command);
void wait_for_device(int device);

// Waits for every device, while no thread can launch anything.
void stop_launches_until_idle();

}  // namespace standin
