// The exception of sharing. Each kind becomes a Python exception of its own.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>

namespace ipcrc {

class ShareError : public std::runtime_error {
 public:
  enum class Kind : uint32_t {
    kOther,
    kStaleMessage,
    kPeerGone,
    kBadMessage,
    kTimeout,
    kIncompleteUpdate,
    kNameInUse
  };

  ShareError(Kind kind, const std::string& text) : std::runtime_error(text), kind_(kind) {}
  Kind kind() const { return kind_; }

 private:
  Kind kind_;
};

// `fault` completes "this message ...".
ShareError bad_message(const std::string& fault);

}  // namespace ipcrc
