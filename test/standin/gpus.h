// The machine's GPUs, which are the same in every process. A "gpu" is an index among these, and a
// "device" is an index among those that CUDA_VISIBLE_DEVICES leaves.
#pragma once

#include <cstdio>
#include <cstdlib>
#include <string>

namespace standin {

constexpr int kGpus = 2;
constexpr char kGpuName[] = "Stand-in GPU";

inline size_t gpu_bytes() {
  const char* mebibytes = std::getenv("STANDIN_GPU_MIB");
  return (mebibytes ? std::strtoull(mebibytes, nullptr, 10) : 8192) << 20;
}

inline bool has_peer_access() {
  return std::getenv("STANDIN_NO_PEER_ACCESS") == nullptr;
}

// All sixteen bytes of a UUID are this one.
inline int uuid_byte(int gpu) {
  return 0xa0 + gpu;
}

inline std::string uuid_text(int gpu) {
  char byte[9];
  std::snprintf(byte, sizeof(byte), "%02x", uuid_byte(gpu));
  std::string text = "GPU";
  for (int bytes : {4, 2, 2, 2, 6}) {
    text += '-';
    while (bytes-- > 0) text += byte;
  }
  return text;
}

}  // namespace standin
