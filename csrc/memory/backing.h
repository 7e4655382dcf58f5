// The physical memory behind an extent, and where such memory comes from.
#pragma once

#include <memory>

#include "os/descriptor.h"
#include "os/units.h"

namespace ipcrc {

// Destroying one gives its memory back, once no other process has it.
class Backing {
 public:
  Backing() = default;
  Backing(const Backing&) = delete;
  Backing& operator=(const Backing&) = delete;
  virtual ~Backing() = default;

  // Makes all of it readable and writable at reserved addresses, or throws and changes nothing.
  virtual void map(Range range) = 0;
  // The caller knows that no queued work uses the range. The addresses stay reserved.
  virtual void unmap(Range range) noexcept = 0;
  // Whether export_file() has one, and it can be mapped more than once.
  virtual bool can_export() const { return false; }
  // A descriptor from which another process can import it. Empty if there is none to be had.
  virtual Descriptor export_file() const { return {}; }
};

// One kind of memory. Thread-safe.
class MemorySource {
 public:
  virtual ~MemorySource() = default;

  // Whether other processes can import its backings.
  virtual bool is_shareable() const = 0;
  virtual Capacity capacity() = 0;
  virtual bool has_room_for(size_t size) { return size <= capacity().free; }
  // Every backing's size is a multiple of this.
  virtual size_t granularity() = 0;
  // Null if the memory has run out.
  virtual std::unique_ptr<Backing> create(size_t size) = 0;
};

}  // namespace ipcrc
