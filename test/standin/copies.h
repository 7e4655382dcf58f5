// What commands do to memory.
#pragma once

#include <string>

#include "streams.h"

namespace standin {

// `size` bytes, as the device sees them.
std::string load(int device, CUdeviceptr start, size_t size);
// Writes the pattern `count` times.
void store(int device, CUdeviceptr start, const std::string& pattern, size_t count = 1);

template <class T>
std::string bytes_of(const T& value) {
  return {reinterpret_cast<const char*>(&value), sizeof(value)};
}

}  // namespace standin
