// What the fuzzers have in common.
#pragma once

#include <cstdlib>

#include "ipc/wire/envelope.h"

namespace ipcrc {

// With a good checksum, which the fuzzer would never find by itself.
inline std::string sealed(char kind, std::string_view body) {
  EnvelopeWriter sealer(kind);
  sealer.append(body);
  return sealer.seal();
}

inline void require(bool condition) {
  if (!condition) std::abort();
}

// Any other exception is a finding.
template <class Parse>
void allow_refusal(Parse parse) {
  try {
    parse();
  } catch (const ShareError& error) {
    require(error.kind() == ShareError::Kind::kBadMessage);
  }
}

}  // namespace ipcrc
