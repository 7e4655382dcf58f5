#include "ipc/wire/envelope.h"

#include <bit>

namespace ipcrc {
namespace {

// Stock PyTorch reads a handle's first byte as a version, and refuses this one as too new. Some
// frameworks take a second byte of 'c' to mean cudaMalloc.
constexpr std::string_view kMagic = "\x7fipc";
// Covers messages, tickets, packets and the layout of ledgers and tables.
constexpr char kProtocolVersion = 5;

constexpr size_t kVersionAt = kMagic.size();
constexpr size_t kKindAt = kVersionAt + 1;
constexpr size_t kChecksumAt = 8;
constexpr size_t kHeaderSize = 16;

// Each step is one-to-one, so damage within one word always shows. It is no defence against malice.
uint64_t checksum(std::string_view bytes) {
  uint64_t sum = bytes.size();
  const auto add = [&](size_t at, size_t size) {
    uint64_t word = 0;
    std::memcpy(&word, bytes.data() + at, size);
    sum = std::rotl((sum ^ word) * 0x9e3779b97f4a7c15, 31);
  };
  add(0, kChecksumAt);
  size_t at = kHeaderSize;
  for (; at + sizeof(sum) <= bytes.size(); at += sizeof(sum)) add(at, sizeof(sum));
  add(at, bytes.size() - at);
  return sum;
}

}  // namespace

EnvelopeWriter::EnvelopeWriter(char kind, size_t expected_size) {
  bytes_.reserve(expected_size);
  bytes_.append(kMagic).resize(kHeaderSize);
  bytes_[kVersionAt] = kProtocolVersion;
  bytes_[kKindAt] = kind;
}

std::string EnvelopeWriter::seal() {
  const uint64_t sum = checksum(bytes_);
  std::memcpy(bytes_.data() + kChecksumAt, &sum, sizeof(sum));
  return std::move(bytes_);
}

bool EnvelopeReader::recognizes(std::string_view bytes) {
  return bytes.starts_with(kMagic);
}

EnvelopeReader::EnvelopeReader(std::string_view bytes, char kind) : Reader(bytes) {
  if (!recognizes(bytes)) throw bad_message("was not made by torch_ipcrc");
  if (bytes.size() < kHeaderSize) throw bad_message("is cut short");
  if (bytes[kVersionAt] != kProtocolVersion) throw bad_message("is of another version");
  uint64_t sum = 0;
  std::memcpy(&sum, bytes.data() + kChecksumAt, sizeof(sum));
  if (sum != checksum(bytes)) throw bad_message("is damaged");
  if (bytes[kKindAt] != kind) throw bad_message("has its parts in the wrong places");
  take_bytes(kHeaderSize);
}

}  // namespace ipcrc
