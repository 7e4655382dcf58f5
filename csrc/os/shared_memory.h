// Nameless memory files (memfd), and mappings of them for records that processes share.
#pragma once

#include <cstddef>

#include "os/descriptor.h"

namespace ipcrc {

// A file of `size` zeros that takes memory only where it is touched. Its size is sealed, so no
// peer can cause a SIGBUS by cutting it short.
Descriptor create_memory_file(const char* name, size_t size);

// The same, but it can grow, and a mapping of it has the first `size` bytes.
Descriptor create_growing_file(const char* name, size_t size);

// Whether `file`, which may be from a peer, is such a file.
bool is_memory_file(const Descriptor& file, size_t size);

class SharedMemory {
 public:
  enum class Access { kRead, kReadWrite };

  // `file` was made with this size. A forked child does not inherit the mapping.
  SharedMemory(const Descriptor& file, size_t size, Access access = Access::kReadWrite);
  SharedMemory(const SharedMemory&) = delete;
  SharedMemory& operator=(const SharedMemory&) = delete;
  ~SharedMemory();

  template <class T>
  T* as() const {
    return static_cast<T*>(data_);
  }

 private:
  void* data_;
  size_t size_;
};

}  // namespace ipcrc
