#include "ipc/wire/packets.h"

#include <unistd.h>

#include <fstream>

namespace ipcrc {

Refusal Refusal::of(const std::exception& error) {
  const auto* ours = dynamic_cast<const ShareError*>(&error);
  Refusal refusal{ours ? ours->kind() : ShareError::Kind::kOther, {}};
  std::string_view(error.what()).copy(refusal.text.data(), refusal.text.size());
  return refusal;
}

ShareError Refusal::error() const {
  std::string printable;
  for (const char letter : text) {
    if (letter == 0) break;
    printable += letter >= ' ' && letter <= '~' ? letter : '?';
  }
  return {kind <= ShareError::Kind::kTimeout ? kind : ShareError::Kind::kOther, printable};
}

Report Report::of(const UsageSummary& summary) {
  Report report{::getpid(), {}, {}, 0};
  std::ifstream("/proc/self/cmdline").read(report.command.data(), report.command.size());
  size_t count = 0;
  for (const auto& [key, row] : summary.rows()) {
    if (count < report.rows.size()) report.rows[count++] = row;
  }
  report.rows_left_out = summary.rows().size() - count;
  return report;
}

Packet::Packet(std::string bytes, std::vector<Descriptor> files)
    : files(std::move(files)), bytes_(std::move(bytes)) {
  EnvelopeReader from(bytes_, kKind);
  type_ = from.take<PacketType>();
  request_ = from.take<uint64_t>();
}

Descriptor Packet::take_file(size_t index) {
  if (index < files.size()) return std::move(files[index]);
  throw ShareError(ShareError::Kind::kOther,
                   "a descriptor from a peer did not arrive, as happens when this process has too "
                   "many open. Raise `ulimit -n`, or close some files.");
}

}  // namespace ipcrc
