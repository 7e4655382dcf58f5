// Copies, memsets, and the words that streams write and wait for.
#include "copies.h"

#include <cstring>

#include "captures.h"
#include "memory.h"

namespace standin {
namespace {

// One end of a copy, and the device that touches it.
struct End {
  CUdeviceptr start;
  int device;
};

bool is_pageable(CUdeviceptr start, size_t size) {
  if (is_device_address(start)) return false;
  const auto* pinned = find_range(space().registered, start);
  require(!pinned || start + size <= pinned->first + pinned->second.size);
  return !pinned;
}

void copy_out(char* to, End from, size_t size) {
  touch(from.device, Use::kCopyFrom, from.start, size,
        [&](char* bytes, size_t offset, size_t piece) { std::memmove(to + offset, bytes, piece); });
}

void copy_in(End to, const char* from, size_t size) {
  touch(to.device, Use::kCopyTo, to.start, size, [&](char* bytes, size_t offset, size_t piece) {
    std::memmove(bytes, from + offset, piece);
  });
}

// Pageable memory is the caller's again on return: a source has been read, and a target written.
void copy(End to, End from, size_t size, Stream& stream) {
  if (size == 0) return;
  char* const host_to = reinterpret_cast<char*>(to.start);
  const char* const host_from = reinterpret_cast<char*>(from.start);
  const bool to_pageable = is_pageable(to.start, size),
             from_pageable = is_pageable(from.start, size);
  if (to_pageable) {
    if (stream.capture) invalidate(*stream.capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    launch(stream, [=] {
      from_pageable ? void(std::memmove(host_to, host_from, size)) : copy_out(host_to, from, size);
      return true;
    });
    wait_for(end_of(stream));
  } else if (from_pageable && stream.capture) {
    launch(stream, [=] { return copy_in(to, host_from, size), true; });
  } else if (from_pageable) {
    launch(stream, [to, staged = std::string(host_from, size)] {
      return copy_in(to, staged.data(), staged.size()), true;
    });
  } else {
    launch(stream, [=] {
      touch(to.device, Use::kCopyTo, to.start, size, [&](char* bytes, size_t offset, size_t piece) {
        copy_out(bytes, {from.start + offset, from.device}, piece);
      });
      return true;
    });
  }
}

CUresult launch_store(CUstream handle, CUdeviceptr start, std::string pattern, size_t count) {
  return context_call([&] {
    const auto stream = stream_of(handle);
    require(start % pattern.size() == 0);
    launch(*stream,
           [=, device = stream->device] { return store(device, start, pattern, count), true; });
  });
}

}  // namespace

std::string load(int device, CUdeviceptr start, size_t size) {
  std::string loaded;
  touch(device, Use::kRead, start, size,
        [&](char* bytes, size_t, size_t piece) { loaded.append(bytes, piece); });
  return loaded;
}

void store(int device, CUdeviceptr start, const std::string& pattern, size_t count) {
  std::string run = pattern;
  while (run.size() < std::min<size_t>(pattern.size() * count, 4096)) run += run;
  touch(device, Use::kWrite, start, pattern.size() * count,
        [&](char* bytes, size_t offset, size_t piece) {
          for (size_t done = 0, step; done < piece; done += step) {
            const size_t phase = (offset + done) % run.size();
            step = std::min(piece - done, run.size() - phase);
            std::memcpy(bytes + done, &run[phase], step);
          }
        });
}

extern "C" {

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream handle) {
  return context_call([&] {
    const auto stream = stream_of(handle);
    copy({to, stream->device}, {from, stream->device}, size, *stream);
  });
}

CUresult cuMemcpyPeerAsync(CUdeviceptr to, CUcontext to_context, CUdeviceptr from,
                           CUcontext from_context, size_t size, CUstream handle) {
  return context_call([&] {
    copy({to, to_context->device}, {from, from_context->device}, size, *stream_of(handle));
  });
}

CUresult cuMemcpy(CUdeviceptr to, CUdeviceptr from, size_t size) {
  const CUresult result = cuMemcpyAsync(to, from, size, nullptr);
  return result == CUDA_SUCCESS ? cuStreamSynchronize(nullptr) : result;
}

CUresult cuMemsetD8Async(CUdeviceptr start, unsigned char value, size_t count, CUstream handle) {
  return launch_store(handle, start, bytes_of(value), count);
}

CUresult cuMemsetD32Async(CUdeviceptr start, unsigned value, size_t count, CUstream handle) {
  return launch_store(handle, start, bytes_of(value), count);
}

// Other processes read these words while they change, so each access is whole. A write releases
// what its stream did before, and a wait acquires that.
CUresult cuStreamWriteValue64(CUstream handle, CUdeviceptr word, cuuint64_t value, unsigned) {
  return context_call([&] {
    const auto stream = stream_of(handle);
    require(word % sizeof(value) == 0 && !is_pageable(word, sizeof(value)));
    launch(*stream, [=, device = stream->device] {
      touch(device, Use::kWrite, word, sizeof(value), [&](char* bytes, size_t, size_t) {
        __atomic_store_n(reinterpret_cast<cuuint64_t*>(bytes), value, __ATOMIC_RELEASE);
      });
      return true;
    });
  });
}

CUresult cuStreamWaitValue64(CUstream handle, CUdeviceptr word, cuuint64_t value, unsigned flags) {
  return context_call([&] {
    const auto stream = stream_of(handle);
    require(word % sizeof(value) == 0 && !is_pageable(word, sizeof(value)));
    require(flags <= CU_STREAM_WAIT_VALUE_EQ, CUDA_ERROR_NOT_SUPPORTED);
    launch(*stream, [=, device = stream->device] {
      int64_t lead = 0;
      touch(device, Use::kRead, word, sizeof(value), [&](char* bytes, size_t, size_t) {
        lead = __atomic_load_n(reinterpret_cast<cuuint64_t*>(bytes), __ATOMIC_ACQUIRE) - value;
      });
      return flags == CU_STREAM_WAIT_VALUE_EQ ? lead == 0 : lead >= 0;
    });
  });
}

}  // extern "C"
}  // namespace standin
