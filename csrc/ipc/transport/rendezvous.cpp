#include "ipc/transport/rendezvous.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <charconv>
#include <filesystem>
#include <fstream>

namespace ipcrc {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kSocketPrefix = "torch_ipcrc.";
// A file has this suffix until it is listening, so that no sweep takes it for a dead process's.
constexpr std::string_view kUnready = ".new";

std::string socket_name(uint64_t name) {
  return std::string(kSocketPrefix) + Peer::format_name(name);
}

std::optional<uint64_t> parse_socket_name(std::string_view text) {
  if (!text.starts_with(kSocketPrefix)) return std::nullopt;
  uint64_t name = 0;
  std::from_chars(text.data() + kSocketPrefix.size(), text.data() + text.size(), name, 16);
  return text == socket_name(name) ? std::optional(name) : std::nullopt;
}

// The address of a socket's file. A path that is too long for one goes through a descriptor.
struct FileAddress {
  FileAddress(const std::string& folder, const std::string& file) : text(folder + "/" + file) {
    if (text.size() <= Socket::kLongestAddress) return;
    shortcut = Descriptor(::open(folder.c_str(), O_PATH | O_CLOEXEC));
    text = "/proc/self/fd/" + std::to_string(shortcut.get()) + "/" + file;
  }

  std::string text;
  Descriptor shortcut;
};

std::vector<std::string> sockets_in(const std::string& folder) {
  std::vector<std::string> files;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error), end; entry != end; entry.increment(error)) {
    if (entry->is_socket(error)) files.push_back(entry->path().filename());
  }
  return files;
}

}  // namespace

std::vector<Socket> Rendezvous::listen(uint64_t name, bool for_others) const {
  std::vector<Socket> sockets;
  sockets.push_back(Socket::listen('\0' + socket_name(name)));
  if (folder_.empty()) return sockets;
  sweep();
  try {
    sockets.push_back(listen_in_folder(name, for_others));
  } catch (const std::system_error& error) {
    throw ShareError(ShareError::Kind::kOther,
                     "this process can't listen in " + folder_ + ": " + error.code().message() +
                         ". Set TORCH_IPCRC_DIR to a folder on a local disk that it can write.");
  }
  return sockets;
}

Socket Rendezvous::listen_in_folder(uint64_t name, bool for_others) const {
  const std::string file = socket_name(name), unready = file + std::string(kUnready);
  Socket socket = Socket::listen(FileAddress(folder_, unready).text);
  const fs::path folder(folder_);
  fs::permissions(folder / unready, static_cast<fs::perms>(for_others ? 0666 : 0600));
  fs::rename(folder / unready, folder / file);
  return socket;
}

void Rendezvous::leave(uint64_t name) const noexcept try {
  if (folder_.empty()) return;
  ::unlink((folder_ + "/" + socket_name(name)).c_str());
  sweep();
} catch (...) {
  // The next process to use the folder sweeps it.
}

PacketSocket Rendezvous::connect(const Peer& peer) const {
  int error = 0;
  Socket socket = Socket::connect('\0' + socket_name(peer.name), error);
  if (error == ECONNREFUSED && !folder_.empty()) {
    socket = Socket::connect(FileAddress(folder_, socket_name(peer.name)).text, error);
  }
  if (socket || error == ECONNREFUSED || error == ENOENT) return socket;
  if (error == EAGAIN) throw peer_silent(peer);
  if (error == EACCES) throw another_user(peer, ::geteuid());
  errno = error;
  throw_errno("connect to a peer");
}

std::set<uint64_t> Rendezvous::names() const {
  std::vector<std::string> candidates = sockets_in(folder_);
  std::ifstream sockets("/proc/net/unix");
  for (std::string line; std::getline(sockets, line);) {
    candidates.push_back(line.substr(line.rfind('@') + 1));
  }
  std::set<uint64_t> names;
  for (const std::string& candidate : candidates) {
    if (const auto name = parse_socket_name(candidate)) names.insert(*name);
  }
  return names;
}

void Rendezvous::sweep() const {
  for (const std::string& file : sockets_in(folder_)) {
    const std::string path = folder_ + "/" + file;
    struct stat status;
    const bool abandoned = file.ends_with(kUnready) &&
                           parse_socket_name(file.substr(0, file.size() - kUnready.size())) &&
                           ::stat(path.c_str(), &status) == 0 &&
                           ::time(nullptr) - status.st_mtime > 3600;
    if (!abandoned && !parse_socket_name(file)) continue;
    int error = 0;
    Socket::connect(FileAddress(folder_, file).text, error);
    if (error == ECONNREFUSED) ::unlink(path.c_str());
  }
}

}  // namespace ipcrc
