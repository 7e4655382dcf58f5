// Carries the descriptors of a ProcessWatch at the end of a Hello or a Welcome.
#pragma once

#include "ipc/wire/packets.h"
#include "os/process_watch.h"

namespace ipcrc {

inline WatchFiles watch_files_of(const ProcessWatch::Handles& handles) {
  return {static_cast<bool>(handles.pidfd), static_cast<bool>(handles.device)};
}

inline void append_watch_files(Packet& packet, ProcessWatch::Handles handles) {
  if (handles.pidfd) packet.files.push_back(std::move(handles.pidfd));
  if (handles.device) packet.files.push_back(std::move(handles.device));
}

// `first` is the number of the packet's descriptors that come before them.
inline ProcessWatch::Handles take_watch_files(Packet& packet, size_t first, WatchFiles which) {
  ProcessWatch::Handles handles;
  if (which.has_pidfd) handles.pidfd = packet.take_file(first++);
  if (which.has_device) handles.device = packet.take_file(first);
  return handles;
}

}  // namespace ipcrc
