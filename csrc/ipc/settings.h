// What the user can choose about sharing.
#pragma once

#include <sys/types.h>

#include <optional>
#include <string>
#include <vector>

#include "os/units.h"

namespace ipcrc {

struct SharingSettings {
  static constexpr Duration kUsualStreamTimeout = std::chrono::seconds(300);

  Duration effective_stream_timeout() const { return stream_timeout.value_or(kUsualStreamTimeout); }

  std::vector<uid_t> allowed_uids = {};
  // For messages that are sent without a limit of their own.
  std::optional<Duration> message_ttl = {};
  // Without one, a stream waits for a sender's for as long as that process runs.
  std::optional<Duration> stream_timeout = {};
  // Where peers in other network namespaces find our socket, and we theirs. Empty for nowhere.
  std::string folder = {};
};

}  // namespace ipcrc
