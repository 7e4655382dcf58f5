#include "sleep/hasher.h"

#include <sys/random.h>

#include <cerrno>

#include "os/descriptor.h"

namespace ipcrc {

Hasher::Hasher() : key_(kLargestPart / sizeof(uint64_t) + 2) {
  for (auto rest = std::as_writable_bytes(std::span(key_)); !rest.empty();) {
    const ssize_t count = ::getrandom(rest.data(), rest.size(), 0);
    if (count < 0 && errno != EINTR) throw_errno("get random bytes");
    if (count > 0) rest = rest.subspan(count);
  }
}

std::vector<Digest> Hasher::digests_of(std::span<const Range> parts) {
  __extension__ using Wide = unsigned __int128;
  std::vector<Digest> digests;
  digests.reserve(parts.size());
  const uint64_t* const key = key_.data();
  for (const Range part : parts) {
    const auto* const words = static_cast<const uint64_t*>(pointer_at(part.start));
    Wide first = 0, second = 0;
    for (size_t i = 0; i < part.size / sizeof(uint64_t); i += 2) {
      first += Wide{words[i] + key[i]} * (words[i + 1] + key[i + 1]);
      second += Wide{words[i] + key[i + 2]} * (words[i + 1] + key[i + 3]);
    }
    digests.push_back({static_cast<uint64_t>(first), static_cast<uint64_t>(first >> 64),
                       static_cast<uint64_t>(second), static_cast<uint64_t>(second >> 64)});
  }
  return digests;
}

}  // namespace ipcrc
