#include "ipc/transport/rendezvous.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <charconv>
#include <cstdio>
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

// Abstract names are open to all users, so these have the user's id too. In a folder that would
// part containers which know one user by different ids.
std::string key_prefix(bool abstract) {
  return std::string(kSocketPrefix) + (abstract ? std::to_string(::geteuid()) + "." : "") + "name.";
}

std::string key_name(const NameKey& key, bool abstract) {
  return key_prefix(abstract).append(key.data(), key.size());
}

std::optional<NameKey> parse_key_name(std::string_view text) {
  NameKey key;
  if (text.size() < key.size()) return std::nullopt;
  text.copy(key.data(), key.size(), text.size() - key.size());
  return text == key_name(key, true) || text == key_name(key, false) ? std::optional(key)
                                                                     : std::nullopt;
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
  sockets.push_back(listen_in_folder(socket_name(name), for_others));
  return sockets;
}

std::vector<Socket> Rendezvous::listen(const NameKey& key) const {
  std::vector<Socket> sockets;
  try {
    sockets.push_back(Socket::listen('\0' + key_name(key, true)));
  } catch (const std::system_error& error) {
    if (error.code() != std::errc::address_in_use) throw;
  }
  if (sockets.empty() || folder_.empty()) return sockets;
  sweep(key);
  if (!sockets.emplace_back(listen_in_folder(key_name(key, false), false))) sockets.clear();
  return sockets;
}

Socket Rendezvous::listen_in_folder(const std::string& file, bool for_others) const try {
  const std::string unready = socket_name(Peer::random().name) + std::string(kUnready);
  Socket socket = Socket::listen(FileAddress(folder_, unready).text);
  const fs::path from = fs::path(folder_) / unready, to = fs::path(folder_) / file;
  fs::permissions(from, static_cast<fs::perms>(for_others ? 0666 : 0600));
  if (parse_socket_name(file)) {
    fs::rename(from, to);
    return socket;
  }
  // Unlike a rename, a link replaces nothing.
  std::error_code error;
  fs::create_hard_link(from, to, error);
  fs::remove(from);
  if (error && error != std::errc::file_exists) throw std::system_error(error);
  return error ? Socket() : std::move(socket);
} catch (const std::system_error& error) {
  throw ShareError(ShareError::Kind::kOther,
                   "this process can't listen in " + folder_ + ": " + error.code().message() +
                       ". Set TORCH_IPCRC_DIR to a folder on a local disk that it can write.");
}

void Rendezvous::leave(uint64_t name) const noexcept try {
  if (folder_.empty()) return;
  ::unlink((folder_ + "/" + socket_name(name)).c_str());
  sweep();
} catch (...) {
  // The next process to use the folder sweeps it.
}

PacketSocket Rendezvous::connect(const Peer& peer) const {
  return connect(socket_name(peer.name), socket_name(peer.name), peer);
}

PacketSocket Rendezvous::connect_by_key(const NameKey& key) const {
  return connect(key_name(key, true), key_name(key, false), {});
}

PacketSocket Rendezvous::connect(const std::string& abstract, const std::string& file,
                                 const Peer& peer) const {
  int error = 0;
  Socket socket = Socket::connect('\0' + abstract, error);
  if (error == ECONNREFUSED && !folder_.empty()) {
    socket = Socket::connect(FileAddress(folder_, file).text, error);
  }
  if (socket || error == ECONNREFUSED || error == ENOENT) return socket;
  if (error == EAGAIN) throw peer_silent(peer);
  if (error == EACCES) throw another_user(peer, ::geteuid());
  errno = error;
  throw_errno("connect to a peer");
}

std::vector<std::string> Rendezvous::all_sockets() const {
  std::vector<std::string> all = sockets_in(folder_);
  std::ifstream sockets("/proc/net/unix");
  for (std::string line; std::getline(sockets, line);) {
    all.push_back(line.substr(line.rfind('@') + 1));
  }
  return all;
}

std::set<uint64_t> Rendezvous::names() const {
  std::set<uint64_t> names;
  for (const std::string& socket : all_sockets()) {
    if (const auto name = parse_socket_name(socket)) names.insert(*name);
  }
  return names;
}

std::set<NameKey> Rendezvous::keys() const {
  std::set<NameKey> keys;
  for (const std::string& socket : all_sockets()) {
    if (const auto key = parse_key_name(socket)) keys.insert(*key);
  }
  return keys;
}

void Rendezvous::sweep(const NameKey& key) const noexcept try {
  if (folder_.empty()) return;
  // A name is used again. So without the lock, a slow sweeper could remove the next one's file.
  const Descriptor folder(::open(folder_.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (::flock(folder.get(), LOCK_EX | LOCK_NB) != 0) return;
  int error = 0;
  Socket::connect(FileAddress(folder_, key_name(key, false)).text, error);
  if (error == ECONNREFUSED) ::unlinkat(folder.get(), key_name(key, false).c_str(), 0);
} catch (...) {
  // The next process to use the folder sweeps it.
}

void Rendezvous::sweep() const {
  for (const std::string& file : sockets_in(folder_)) {
    if (const auto key = parse_key_name(file)) sweep(*key);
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
