// The stream and the hasher with which one caller at a time copies backups. Each is made at first
// need.
#pragma once

#include <functional>

#include "sleep/copier.h"
#include "sleep/hasher.h"

namespace ipcrc {

// It may throw, or give null, and every sleep then copies all.
using MakeHasher = std::function<std::unique_ptr<Hasher>()>;

class Mover {
 public:
  Mover(Driver& driver, MakeHasher make_hasher)
      : streams_(driver.streams()), make_hasher_(std::move(make_hasher)) {}
  ~Mover() {
    if (stream_ != nullptr) streams_->destroy_stream(stream_);
  }

  Copier copier() {
    if (streams_ != nullptr && stream_ == nullptr) stream_ = streams_->create_stream();
    return {streams_, stream_};
  }

  // May be null.
  Hasher* hasher() {
    try {
      if (!hasher_) hasher_ = make_hasher_();
    } catch (const std::runtime_error&) {
      // The GPU may be too full for the kernel now, and have room at the next sleep.
    }
    return hasher_.get();
  }

 private:
  Streams* const streams_;
  const MakeHasher make_hasher_;
  StreamHandle stream_ = nullptr;
  std::unique_ptr<Hasher> hasher_;
};

}  // namespace ipcrc
