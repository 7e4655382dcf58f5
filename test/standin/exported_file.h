// The 64-byte handles of memory and events. Each is the path of a descriptor under /proc, so it
// opens only while its exporter lives.
#pragma once

#include <fcntl.h>
#include <unistd.h>

#include <cstdio>
#include <cstring>
#include <string>

#include "calls.h"

namespace standin {

using IpcHandle = char[CU_IPC_HANDLE_SIZE];

inline void name_file(IpcHandle& handle, int file) {
  std::memset(handle, 0, sizeof(handle));
  std::snprintf(handle, sizeof(handle), "/proc/%d/fd/%d", ::getpid(), file);
}

struct ExportedFile {
  explicit ExportedFile(const IpcHandle& handle) {
    const std::string path(handle, ::strnlen(handle, sizeof(handle)));
    require(path.starts_with("/proc/"));
    require(!path.starts_with("/proc/" + std::to_string(::getpid()) + "/"),
            CUDA_ERROR_INVALID_CONTEXT);
    file = ::open(path.c_str(), O_RDWR | O_CLOEXEC);
    require(file >= 0, CUDA_ERROR_INVALID_HANDLE);
  }
  ExportedFile(const ExportedFile&) = delete;
  ~ExportedFile() { ::close(file); }

  int file;
};

}  // namespace standin
