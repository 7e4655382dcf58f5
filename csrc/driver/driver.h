// Everything that the other layers ask of one device. The words are those of docs/architecture.md.
#pragma once

#include <array>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "driver/classic_calls.h"
#include "driver/streams.h"
#include "os/descriptor.h"
#include "os/mutex.h"

namespace ipcrc {

// Names a device in every process of a machine, however they number it. The host's is all zeros.
using Uuid = std::array<uint8_t, 16>;

// As nvidia-smi prints it.
std::string format_uuid(const Uuid& uuid);

class Driver {
 public:
  using Handle = uint64_t;
  static constexpr int kHostIndex = -1;

  Driver(int index, const Uuid& uuid) : index_(index), uuid_(uuid) {}
  Driver(const Driver&) = delete;
  Driver& operator=(const Driver&) = delete;
  virtual ~Driver() = default;

  // This process's number for the device.
  int index() const { return index_; }
  const Uuid& uuid() const { return uuid_; }

  // See AbsentDriver.
  virtual bool is_absent() const { return false; }
  // Null where all work is done by the time that its call returns.
  virtual Streams* streams() = 0;
  // Null where there is only mapped memory.
  virtual ClassicCalls* classic() { return nullptr; }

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

  // Gives back what it can of the memory under a mapped range, whose contents are lost.
  virtual void discard(Range) noexcept {}

  // Lets this device and its peers, later ones too, read and write a mapped range of its memory.
  void grant(Range range);
  // Call this before unmapping the range.
  void forget_grant(Range range) noexcept;
  // On return `peer` can reach every range, whichever thread was the first to ask.
  void add_peer(Driver& peer);
  std::vector<Driver*> peers();

 protected:
  // Lets this device read and write a mapped range, whichever device it lies on.
  virtual void open_for_self(Range range) = 0;
  virtual bool can_reach(const Driver& home) = 0;

 private:
  const int index_;
  const Uuid uuid_;

  LeafMutex grants_mutex_;
  std::vector<Driver*> peers_;
  std::set<Range> granted_;
};

struct Stream {
  Driver* driver = nullptr;
  StreamHandle handle = nullptr;
  // False if the program may destroy it. It may then be touched only while it is current.
  bool lasts = true;
  // True if the program keeps it only until it has dropped the block that it was recorded on.
  bool ends_at_drop = false;

  bool operator==(const Stream& other) const {
    return driver == other.driver && handle == other.handle;
  }
};

// The calling thread's, as the program has set it.
inline Stream current_stream(Driver& driver) {
  Streams* streams = driver.streams();
  const Streams::Current current = streams ? streams->current() : Streams::Current();
  return {&driver, current.handle, current.lasts};
}

inline bool is_capturing(Stream stream) {
  Streams* streams = stream.driver->streams();
  return streams != nullptr && streams->is_capturing(stream.handle);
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
