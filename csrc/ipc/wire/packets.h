// What peers say to each other. The side that connects asks, and the side that listens answers.
// None of it is needed to open or drop a block whose extents are mapped already.
#pragma once

#include <array>

#include "ipc/wire/credits.h"
#include "ipc/wire/envelope.h"
#include "ipc/wire/message.h"
#include "ipc/wire/open_errors.h"
#include "ipc/wire/usage_summary.h"

namespace ipcrc {

enum class PacketType : uint64_t {
  kHello,
  kWelcome,
  kFetch,
  kExtents,
  kInquire,
  kReferences,
  kRefusal,
  kDoorbell,
  kForget,
  kForgot,
  kSpentOrphan,
  kSurvey,
  kReport,
  kRevoke,
  kRevoked,
  kNudge,
  kRecall,
  kRecalled,
  kRedeem,
  kRedeemed,
  kGreeting,
  kLookup,
  kFound,
};

// Which descriptors a process has added to the end of a packet, for its peer's ProcessWatch.
struct WatchFiles {
  uint32_t has_pidfd = 0;
  uint32_t has_device = 0;
};

// Registers a holder. Carries a proof of its user (identity.h).
struct Hello {
  static constexpr auto kType = PacketType::kHello;
  Peer peer;
  WatchFiles watch_files = {};
};

// Carries the ledger, the new holder's table, the stream counters and the channel table.
struct Welcome {
  static constexpr auto kType = PacketType::kWelcome;
  Peer peer;
  WatchFiles watch_files = {};
};

inline constexpr size_t kExtentsInAPacket = 32;

// Asks the owner, or a forwarder if the owner is gone, for a block's extents from `from` upwards.
struct Fetch {
  static constexpr auto kType = PacketType::kFetch;
  BlockRef block;
  CreditId credit;
  // Whether the asker has a table with the owner.
  uint32_t registered;
  // Whether it has a seat in the owner's residence table.
  uint32_t has_seat;
  Address from;
  // The extents that the asker has mapped. The rest of the array is 0.
  std::array<ExtentId, kExtentsInAPacket> known;
};

struct ExtentRecord {
  static constexpr uint64_t kNoEntry = UINT64_MAX;
  static constexpr uint64_t kNoFile = UINT64_MAX;

  ExtentId id;
  Range range;
  // Its place in the owner's residence table.
  uint64_t entry = kNoEntry;
  // That of the memory whose descriptor comes with it.
  uint64_t edition = kNoFile;
  // Such an extent has no descriptor. It has a handle instead, unless the asker knows it.
  uint64_t is_classic = false;
  ClassicHandle handle = {};
};

// Carries the residence table if it says so, and then a descriptor for each record that has an
// edition. The rest of the array has the id 0.
struct Extents {
  static constexpr auto kType = PacketType::kExtents;
  std::array<ExtentRecord, kExtentsInAPacket> records;
  uint64_t has_table;
};

// Takes one read of a strict message, or is refused as stale. It goes to the block's owner, or to
// the forwarder if the owner is gone.
struct Redeem {
  static constexpr auto kType = PacketType::kRedeem;
  BlockId block;
  CreditId credit;
  // When the asker stops waiting, as in Delivery::expires. No read is taken after that.
  uint64_t expires;
};

struct Redeemed {
  static constexpr auto kType = PacketType::kRedeemed;
  uint64_t unused = 0;
};

struct Inquire {
  static constexpr auto kType = PacketType::kInquire;
  BlockId block;
  Peer sender;
  CreditId credit;
};

// Answers an Inquire. All zeros for a block that is retired.
struct References {
  static constexpr auto kType = PacketType::kReferences;
  // Processes that have the block, the owner included, plus the reads left of all its messages.
  uint64_t references;
  // The reads left of the one message, plus the holders other than a sender that forwarded it.
  uint64_t unreleased;
  // The reads left of the messages that those holders, or earlier ones, have sent on.
  uint64_t sent_on;
};

// Answers any request that failed.
struct Refusal {
  static constexpr auto kType = PacketType::kRefusal;
  ShareError::Kind kind;
  std::array<char, 508> text;

  static Refusal of(const std::exception& error);
  ShareError error() const;
};

// Wakes an owner, which then reads the tables.
struct Doorbell {
  static constexpr auto kType = PacketType::kDoorbell;
  uint64_t unused = 0;
};

// From an owner that has released an extent. The holder unmaps it, and says Forgot.
struct Forget {
  static constexpr auto kType = PacketType::kForget;
  ExtentRecord extent;
};

struct Forgot {
  static constexpr auto kType = PacketType::kForgot;
  // How many Forgets it answers.
  uint64_t count = 1;
};

// Tells a forwarder of a spend that the owner, being gone, can't echo.
struct SpentOrphan {
  static constexpr auto kType = PacketType::kSpentOrphan;
  Peer owner;
  Spend spend;
};

// Has a process look at its residence tables. It needs no Hello and no proof.
struct Nudge {
  static constexpr auto kType = PacketType::kNudge;
  uint64_t unused = 0;
};

// What a publication's socket says to whoever connects: the process to send a Lookup to.
struct Greeting {
  static constexpr auto kType = PacketType::kGreeting;
  uint64_t name;
  int64_t pid;
};

// The requests from here on need no Hello, and carry the proof themselves. A Doorbell goes first,
// which the server sends back to show that it is reading.

// Asks for the resident memory of these entries in the residence table of `owner`.
struct Recall {
  static constexpr auto kType = PacketType::kRecall;
  uint64_t owner;
  std::array<uint32_t, kExtentsInAPacket> entries;
};

// Carries a descriptor for each edition that is not ExtentRecord::kNoFile.
struct Recalled {
  static constexpr auto kType = PacketType::kRecalled;
  std::array<uint64_t, kExtentsInAPacket> editions;
};

// Stands for a publication's name: the start of its SHA-256, in hexadecimal digits.
using NameKey = std::array<char, 32>;

struct Lookup {
  static constexpr auto kType = PacketType::kLookup;
  NameKey key;
  // The name for which the answer's proof is to be made.
  uint64_t challenge;
};

// Carries a proof, the publication's file, and the sockets that listen under its name.
struct Found {
  static constexpr auto kType = PacketType::kFound;
  Peer member;
  uint64_t sockets;
};

struct Survey {
  static constexpr auto kType = PacketType::kSurvey;
  uint64_t unused = 0;
};

// The rest of each array is 0.
struct Report {
  static constexpr auto kType = PacketType::kReport;
  // In its own PID namespace.
  int64_t pid;
  // With a zero after each argument.
  std::array<char, 4096> command;
  std::array<UsageSummary::Row, 440> rows;
  uint64_t rows_left_out;

  static Report of(const UsageSummary& summary);
};

struct Revoke {
  static constexpr auto kType = PacketType::kRevoke;
  int64_t older_than_ns;
};

struct Revoked {
  static constexpr auto kType = PacketType::kRevoked;
  uint64_t messages;
};

class Packet {
 public:
  static constexpr size_t kLargest = 32 * 1024;

  // An answer has the number of its request. Any other packet has 0.
  template <class Body>
  explicit Packet(const Body& body, uint64_t request = 0)
      : bytes_(EnvelopeWriter(kKind).add(Body::kType).add(request).add(body).seal()),
        type_(Body::kType),
        request_(request) {
    static_assert(sizeof(Body) + 32 <= kLargest);
  }

  // Throws BadMessage unless it is intact.
  Packet(std::string bytes, std::vector<Descriptor> files);

  PacketType type() const { return type_; }
  uint64_t request() const { return request_; }
  const std::string& bytes() const { return bytes_; }

  // Throws the refusal if it is one, and BadMessage if it is of any other type.
  template <class Body>
  Body as() const {
    if (type_ == PacketType::kRefusal) throw body<Refusal>().error();
    if (type_ != Body::kType) throw bad_message("drew an answer of the wrong type");
    return body<Body>();
  }

  // Throws if the descriptor did not arrive.
  Descriptor take_file(size_t index);

  std::vector<Descriptor> files;

 private:
  static constexpr char kKind = 'P';

  template <class Body>
  Body body() const {
    EnvelopeReader from(bytes_, kKind);
    from.take<PacketType>();
    from.take<uint64_t>();
    const Body body = from.take<Body>();
    if (!from.done()) throw bad_message("goes on after its end");
    return body;
  }

  std::string bytes_;
  PacketType type_;
  uint64_t request_;
};

}  // namespace ipcrc
