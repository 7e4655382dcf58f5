// Classic memory as a backing. It has its addresses from the start, and can have no others.
#pragma once

#include "driver/classic_calls.h"
#include "memory/backing.h"

namespace ipcrc {

class ClassicBacking final : public Backing {
 public:
  // Null if the memory has run out.
  static std::unique_ptr<ClassicBacking> create(ClassicCalls& calls, size_t size) {
    const std::optional<Address> start = calls.allocate(size);
    return std::unique_ptr<ClassicBacking>(start ? new ClassicBacking(calls, *start, true)
                                                 : nullptr);
  }
  static std::unique_ptr<ClassicBacking> open(ClassicCalls& calls, const ClassicHandle& handle) {
    return std::unique_ptr<ClassicBacking>(new ClassicBacking(calls, calls.open(handle), false));
  }
  // A free waits for the device's running kernels.
  ~ClassicBacking() override { is_own_ ? calls_.free(start_) : calls_.close(start_); }

  Address start() const { return start_; }

  void map(Range) override {}
  void unmap(Range) noexcept override {}

 private:
  ClassicBacking(ClassicCalls& calls, Address start, bool is_own)
      : calls_(calls), start_(start), is_own_(is_own) {}

  ClassicCalls& calls_;
  const Address start_;
  const bool is_own_;
};

}  // namespace ipcrc
