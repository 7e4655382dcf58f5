// The bytes that let a process open a block. docs/sharing.md explains the protocol.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "driver/driver.h"
#include "heap/block.h"
#include "ipc/wire/envelope.h"
#include "memory/extent.h"

namespace ipcrc {

struct Peer {
  // Random, and in its socket's name, which any user can read.
  uint64_t name;
  // Random too, but known only from its messages. So nobody can pose as it once it has ended.
  uint64_t secret;
  // Only for error messages and reports: it may be from another PID namespace.
  int64_t pid;

  static Peer random();
  // 16 hexadecimal digits.
  static std::string format_name(uint64_t name);
  std::string describe() const { return "process " + std::to_string(pid); }
  bool operator==(const Peer&) const = default;
};

inline constexpr Slot kMostSlots = 1 << 24;

// Names a shared block for ever: a slot's generation rises each time that it is retired.
struct BlockId {
  Peer owner;
  uint64_t slot;
  uint64_t generation;

  bool operator==(const BlockId&) const = default;
};

// Where a block is. The addresses are the owner's.
struct BlockRef {
  BlockId id;
  Uuid device;
  Range arena;
  Range range;
  Layout layout;
};

// Unique among all senders: each counts up from a random start.
using CreditId = uint64_t;

// A StreamFence of the process `peer`.
struct PeerFence {
  // In `value`: the peer ended before the fence passed, so the data may be incomplete.
  static constexpr uint64_t kLost = UINT64_MAX;

  Peer peer;
  uint64_t counter;
  uint64_t value;
};

// The part that differs between two messages for one block.
struct Delivery {
  static constexpr size_t kMostFences = 4;

  BlockId block;
  Peer sender;
  CreditId credit;
  // The sender's number for the device.
  int32_t device_index;
  // The fences that had not passed at the send: the sender's own, and those that it was waiting
  // for.
  std::vector<PeerFence> fences;
  // In milliseconds of the wall clock, which all namespaces share, or 0 for never. It only selects
  // the text of an error: the credit enforces the time limit.
  uint64_t expires = 0;

  static uint64_t expiry_after(Duration ttl);
  static bool is_past(uint64_t expiry);
  bool has_expired() const { return is_past(expires); }

  std::string encode() const;
  static Delivery decode(std::string_view bytes);
};

struct Message {
  BlockRef block;
  // The part of the block that is the storage.
  Range storage;
  Delivery delivery;

  // All but the delivery. It is the same whenever one storage is sent.
  std::string encode_handle() const;
  // Throws BadMessage unless all sizes and indexes are in range.
  static Message decode(std::string_view handle, std::string_view delivery);

  // The same, as a part of a larger envelope.
  void write(EnvelopeWriter& to) const;
  static Message read(EnvelopeReader& from);
};

}  // namespace ipcrc
