// The error for a request that can't be met, which says where the memory is.
#pragma once

#include <exception>
#include <string>

#include "heap/heap.h"

namespace ipcrc {

class OutOfMemory : public std::exception {
 public:
  // `limbo` is what the sharing layer has to say.
  OutOfMemory(Heap& heap, size_t requested, const std::string& limbo);

  const char* what() const noexcept override { return text_.c_str(); }

  size_t allocated = 0;
  size_t reserved = 0;
  Capacity capacity{};

 private:
  std::string text_;
};

}  // namespace ipcrc
