#include "ipc/owner/limbo_report.h"

#include <algorithm>

namespace ipcrc {

std::string describe_limbo_of(const std::vector<SharedBlock>& blocks, const Driver& driver) {
  constexpr size_t kMostNamed = 8;
  size_t total = 0, unopened = 0;
  std::map<int64_t, size_t> by_pid;
  for (const SharedBlock& block : blocks) {
    if (!block.in_limbo || block.driver != &driver) continue;
    total += block.nbytes;
    if (block.unopened > 0) unopened += block.nbytes;
    for (const int64_t pid : block.pids) by_pid[pid] += block.nbytes;
  }
  if (total == 0) return {};

  std::vector<std::pair<int64_t, size_t>> holders(by_pid.begin(), by_pid.end());
  std::ranges::stable_sort(holders, std::greater(), &std::pair<int64_t, size_t>::second);
  std::string text = format_size(total) + " was dropped here and is still shared";
  for (size_t i = 0; i < std::min(holders.size(), kMostNamed); ++i) {
    text += "; process " + std::to_string(holders[i].first) + " holds " +
            format_size(holders[i].second);
  }
  if (holders.size() > kMostNamed) {
    text += "; " + std::to_string(holders.size() - kMostNamed) + " more processes hold some";
  }
  if (unopened > 0) {
    text += "; unopened messages hold " + format_size(unopened) +
            ", which torch_ipcrc.revoke_unopened() frees";
  }
  return text + ".";
}

}  // namespace ipcrc
