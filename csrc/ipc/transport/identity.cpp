#include "ipc/transport/identity.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>

#include "ipc/wire/open_errors.h"

namespace ipcrc {
namespace {

constexpr int kProofSeals = F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_WRITE;

std::string proof_text(const Peer& server) {
  return "torch_ipcrc client of " + Peer::format_name(server.name);
}

// Whether `uid` stands for every user that our namespace does not map.
bool is_ambiguous(uid_t uid) {
  uid_t overflow = 65534;
  if (uid_t set = 0; std::ifstream("/proc/sys/kernel/overflowuid") >> set) overflow = set;
  if (uid != overflow) return false;
  std::ifstream map("/proc/self/uid_map");
  // A kernel without user namespaces has no such file.
  if (!map) return ::access("/proc/self", F_OK) != 0;
  uint64_t mapped = 0;
  for (uint64_t inside, outside, count; map >> inside >> outside >> count;) mapped += count;
  return mapped < UINT32_MAX;
}

ShareError refusal_of(uid_t uid, const Peer& self) {
  return is_ambiguous(uid) ? unmapped_user(self, uid) : another_user(self, uid);
}

}  // namespace

Descriptor make_proof(const Peer& server) {
  const std::string text = proof_text(server);
  Descriptor file(checked(::memfd_create("ipcrc-proof", MFD_CLOEXEC | MFD_ALLOW_SEALING),
                          "create a memory file"));
  checked(static_cast<int>(::write(file.get(), text.data(), text.size())), "write a memory file");
  checked(::fcntl(file.get(), F_ADD_SEALS, kProofSeals), "seal a memory file");
  return file;
}

void check_uid(uid_t uid, const Peer& self, std::span<const uid_t> allowed_uids) {
  if (uid != ::geteuid() && std::ranges::count(allowed_uids, uid) == 0) throw refusal_of(uid, self);
}

void check_proof(const Descriptor& proof, const Peer& self, std::span<const uid_t> allowed_uids) {
  const std::string expected = proof_text(self);
  std::string text(expected.size(), 0);
  struct stat status;
  // The seals first: only a memory file has any, and reading another kind could block.
  const int seals = ::fcntl(proof.get(), F_GET_SEALS);
  if (seals < 0 || (seals & kProofSeals) != kProofSeals || ::fstat(proof.get(), &status) != 0 ||
      status.st_size != std::ssize(text) || ::pread(proof.get(), text.data(), text.size(), 0) < 0 ||
      text != expected) {
    throw bad_message("came with no proof of its user");
  }
  const uid_t uid = status.st_uid;
  check_uid(uid, self, allowed_uids);
  // Only a file's owner may change its mode. The kernel compares the real users for that, and no
  // capability in a namespace covers one that is not mapped there.
  if (uid == ::geteuid() && ::fchmod(proof.get(), S_IRUSR) == 0) return;
  if (is_ambiguous(uid)) throw unmapped_user(self, uid);
}

}  // namespace ipcrc
