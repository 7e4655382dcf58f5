// Wraps plain structs in a version and a checksum, for messages and for packets on a socket.
// Both sides are on one machine, so the byte order is its own.
#pragma once

#include <cstring>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>

#include "ipc/wire/errors.h"

namespace ipcrc {

template <class T>
concept Plain = std::is_trivially_copyable_v<T> && std::has_unique_object_representations_v<T>;

inline void require_in_range(bool condition) {
  if (!condition) throw bad_message("has a value that is out of range");
}

class Writer {
 public:
  template <Plain T>
  void add(const T& value) {
    append({reinterpret_cast<const char*>(&value), sizeof(T)});
  }
  void append(std::string_view bytes) { bytes_.append(bytes); }
  std::string_view bytes() const { return bytes_; }

 protected:
  std::string bytes_;
};

// Throws BadMessage instead of reading past the end.
class Reader {
 public:
  explicit Reader(std::string_view bytes) : rest_(bytes) {}

  std::string_view take_bytes(size_t size) {
    if (rest_.size() < size) throw bad_message("is cut short");
    return std::exchange(rest_, rest_.substr(size)).substr(0, size);
  }
  template <Plain T>
  T take() {
    T value;
    std::memcpy(&value, take_bytes(sizeof(T)).data(), sizeof(T));
    return value;
  }

  std::string_view rest() const { return rest_; }
  bool done() const { return rest_.empty(); }

 private:
  std::string_view rest_;
};

// `kind` is one letter, which tells the envelopes apart.
class EnvelopeWriter : public Writer {
 public:
  explicit EnvelopeWriter(char kind, size_t expected_size = 160);

  template <Plain T>
  EnvelopeWriter& add(const T& value) {
    Writer::add(value);
    return *this;
  }

  std::string seal();
};

// Throws BadMessage for anything but an intact envelope of `kind`.
class EnvelopeReader : public Reader {
 public:
  EnvelopeReader(std::string_view bytes, char kind);

  // Whether `bytes` claims to be an envelope of ours, of any version.
  static bool recognizes(std::string_view bytes);
};

}  // namespace ipcrc
