// The queues of a device that runs work later than it is asked to.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "os/units.h"

namespace ipcrc {

using StreamHandle = void*;

class Streams {
 public:
  enum class State { kIdle, kBusy, kCapturing };
  using Event = void*;
  // Of a graph.
  using Node = void*;
  // Names one capture for the life of the process.
  using CaptureId = uint64_t;
  static constexpr CaptureId kNoCapture = 0;
  // A capture that has failed and is not ended yet. It will make no graph.
  static constexpr CaptureId kBrokenCapture = UINT64_MAX;

  struct Current {
    StreamHandle handle = nullptr;
    // False if the program may destroy it.
    bool lasts = true;
  };

  virtual ~Streams() = default;

  // The calling thread's, as the program has set it.
  virtual Current current() = 0;
  // Whether the calling thread works on this device in a context of the program's, such as a green
  // one. Its default stream, and any that it makes, are then not those that these calls reach.
  virtual bool in_other_context() = 0;
  // This breaks a capture that another thread begins on the stream at the same moment.
  virtual State state(StreamHandle stream) = 0;
  // Cheap, and safe at any moment.
  virtual bool is_capturing(StreamHandle stream) = 0;
  // The capture that the stream is part of. Only a thread that takes part in it may ask: the driver
  // crashes if another thread ends the capture meanwhile.
  virtual CaptureId capture_of(StreamHandle stream) = 0;
  // What the stream's next node would come after. Nothing unless it is part of `capture`. The same
  // threads may ask.
  virtual std::optional<std::vector<Node>> last_nodes(StreamHandle stream, CaptureId capture) = 0;
  // Those that `node` comes directly after, or none if the driver won't say.
  virtual std::vector<Node> nodes_before(Node node) = 0;
  // Keeps `token` until the graph that `stream` is capturing, and every replay of it, is gone.
  virtual void keep_in_graph(StreamHandle stream, std::shared_ptr<void> token) = 0;

  // Unlike a handle, an id is never given to a later stream.
  virtual uint64_t id(StreamHandle stream) = 0;
  // A stream of our own, which waits for no other unless it is told to.
  virtual StreamHandle create_stream() = 0;
  virtual void destroy_stream(StreamHandle stream) noexcept = 0;

  // Lets the device's streams reach host memory. Returns the address that they know it by.
  virtual Address attach(void* memory, size_t size) = 0;
  // Waits for every running kernel, and holds up other threads' launches meanwhile.
  virtual void detach(void* memory) noexcept = 0;
  // Queues a store to an attached 64-bit word.
  virtual void write_word(StreamHandle stream, Address word, uint64_t value) = 0;
  // Holds the stream back until an attached word is at least `value`.
  virtual void wait_word(StreamHandle stream, Address word, uint64_t value) = 0;

  // Queues a copy between the device's memory and one attached range.
  virtual void copy(StreamHandle stream, Address to, Range from) = 0;

  virtual Event record_event(StreamHandle stream) = 0;
  // An event behind the work of every stream, which breaks any capture. Null if the driver is too
  // old to have one.
  virtual Event record_event_on_all() = 0;
  // Destroys the event and returns true, if its stream has passed it.
  virtual bool finish_event(Event event) = 0;
  // Waits until the event is passed.
  virtual void await_event(Event event) = 0;
  // Holds `stream` back until the event is passed. The event may be discarded at once.
  virtual void wait_event(StreamHandle stream, Event event) = 0;
  virtual void discard_event(Event event) noexcept = 0;

  // Waits for every stream. That holds up no other thread, and breaks any capture.
  virtual void synchronize() = 0;
  // Waits as the stock allocator does when it frees, which holds up other threads' calls and breaks
  // no capture. So it is safe beside a foreign capture that we have not heard of.
  virtual void synchronize_beside_captures() = 0;
  // Takes the little memory that the above frees, while the device still has some.
  virtual void prepare_to_synchronize() = 0;
};

}  // namespace ipcrc
