// Everything that the other layers ask of one device. The words are those of docs/architecture.md.
#pragma once

#include <array>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "driver/descriptor.h"
#include "driver/units.h"

namespace ipcrc {

using StreamHandle = void*;

// Names a device in every process of a machine, however they number it. The host's is all zeros.
using Uuid = std::array<uint8_t, 16>;

// As nvidia-smi prints it.
std::string format_uuid(const Uuid& uuid);

// The queues of a device that runs work later than it is asked to.
class Streams {
 public:
  enum class State { kIdle, kBusy, kCapturing };
  using Event = void*;

  virtual ~Streams() = default;

  virtual State state(StreamHandle stream) = 0;
  // Unlike a handle, an id is never given to a later stream.
  virtual uint64_t id(StreamHandle stream) = 0;

  // Lets the device's streams reach host memory. Returns the address that they know it by.
  virtual Address attach(void* memory, size_t size) = 0;
  // Waits for every running kernel, and holds up other threads' launches meanwhile.
  virtual void detach(void* memory) noexcept = 0;
  // Queues a store to an attached 64-bit word.
  virtual void write_word(StreamHandle stream, Address word, uint64_t value) = 0;
  // Holds the stream back until an attached word is at least `value`.
  virtual void wait_word(StreamHandle stream, Address word, uint64_t value) = 0;

  virtual Event record_event(StreamHandle stream) = 0;
  // Destroys the event and returns true, if its stream has passed it.
  virtual bool finish_event(Event event) = 0;
  // Holds `stream` back until the event is passed. The event may be discarded at once.
  virtual void wait_event(StreamHandle stream, Event event) = 0;
  virtual void discard_event(Event event) noexcept = 0;

  // Waits for every stream. No stream may be capturing.
  virtual void synchronize() = 0;
};

class Driver {
 public:
  using Handle = uint64_t;
  static constexpr int kHostIndex = -1;

  struct Capacity {
    size_t free;
    size_t total;
  };

  Driver(int index, const Uuid& uuid) : index_(index), uuid_(uuid) {}
  Driver(const Driver&) = delete;
  Driver& operator=(const Driver&) = delete;
  virtual ~Driver() = default;

  // This process's number for the device.
  int index() const { return index_; }
  const Uuid& uuid() const { return uuid_; }

  // Null where all work is done by the time that its call returns.
  virtual Streams* streams() = 0;

  virtual Capacity capacity() = 0;
  // Every extent's size and address are multiples of this.
  virtual size_t granularity() = 0;

  // These two return nothing when the addresses or the memory have run out. Every other failure,
  // here and below, throws.
  virtual std::optional<Address> reserve(size_t size, size_t alignment) = 0;
  virtual std::optional<Handle> create(size_t size) = 0;

  virtual Descriptor export_handle(Handle handle) = 0;
  virtual Handle import_handle(const Descriptor& file) = 0;

  // Maps a whole extent at reserved addresses. The mapping keeps the memory alive.
  virtual void map(Range range, Handle handle) = 0;

  virtual void unreserve(Range range) noexcept = 0;
  virtual void release(Handle handle) noexcept = 0;
  // Does not wait for kernels that use the range.
  virtual void unmap(Range range) noexcept = 0;

  // Lets this device and its peers read and write a mapped range of this device's memory.
  void grant(Range range);
  // Returns false if `peer` was one already. Ranges that are mapped by now need grant() again.
  bool add_peer(Driver& peer);

 protected:
  // Lets this device read and write a mapped range, whichever device it lies on.
  virtual void open_for_self(Range range) = 0;
  virtual bool can_reach(const Driver& home) = 0;

 private:
  const int index_;
  const Uuid uuid_;
  std::mutex peers_mutex_;
  std::vector<Driver*> peers_;
};

struct Stream {
  Driver* driver = nullptr;
  StreamHandle handle = nullptr;

  bool operator==(const Stream&) const = default;
};

inline bool is_capturing(Stream stream) {
  Streams* streams = stream.driver->streams();
  return streams != nullptr && streams->state(stream.handle) == Streams::State::kCapturing;
}

// The few streams that have used one block.
class StreamSet {
 public:
  void add(Stream stream);
  bool empty() const { return streams_.empty(); }
  auto begin() const { return streams_.begin(); }
  auto end() const { return streams_.end(); }

 private:
  std::vector<Stream> streams_;
};

}  // namespace ipcrc
