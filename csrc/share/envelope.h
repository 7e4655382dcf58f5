// Wraps plain structs in a version and a checksum, for messages and for packets on a socket.
// Both sides are on one machine, so the byte order is its own.
#pragma once

#include <cstring>
#include <string>
#include <string_view>
#include <type_traits>

#include "share/errors.h"

namespace ipcrc {

template <class T>
concept Plain = std::is_trivially_copyable_v<T> && std::has_unique_object_representations_v<T>;

// `kind` is one letter, which tells the envelopes apart.
class Sealer {
 public:
  explicit Sealer(char kind);

  template <Plain T>
  Sealer& add(const T& value) {
    bytes_.append(reinterpret_cast<const char*>(&value), sizeof(T));
    return *this;
  }

  std::string seal();

 private:
  std::string bytes_;
};

// Throws BadMessage for anything but an intact envelope of `kind`.
class Unsealer {
 public:
  Unsealer(std::string_view bytes, char kind);

  // Whether `bytes` claims to be an envelope of ours, of any version.
  static bool recognizes(std::string_view bytes);

  template <Plain T>
  T take() {
    if (rest_.size() < sizeof(T)) throw bad_message("is cut short");
    T value;
    std::memcpy(&value, rest_.data(), sizeof(T));
    rest_.remove_prefix(sizeof(T));
    return value;
  }

  bool done() const { return rest_.empty(); }

 private:
  std::string_view rest_;
};

}  // namespace ipcrc
