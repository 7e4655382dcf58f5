#include "os/memory_left.h"

#include <algorithm>
#include <fstream>
#include <optional>

namespace ipcrc {
namespace {

struct GroupFiles {
  // What stands between a line's number and its path in /proc/self/cgroup.
  const char* controller;
  const char* mount;
  const char* limit;
  const char* usage;
  // The page cache counts as usage, and the kernel drops it before it kills.
  const char* cache[2];
};

constexpr GroupFiles kGroupVersions[] = {
    {"::", "/sys/fs/cgroup", "memory.max", "memory.current", {"active_file", "inactive_file"}},
    {":memory:",
     "/sys/fs/cgroup/memory",
     "memory.limit_in_bytes",
     "memory.usage_in_bytes",
     {"total_active_file", "total_inactive_file"}},
};

// The number after the word `key`, or the first of the file.
std::optional<size_t> read_number(const std::string& path, const std::string& key = "") {
  std::ifstream file(path);
  for (std::string word; word != key && file >> word;) {
  }
  size_t number = 0;
  return file >> number ? std::optional(number) : std::nullopt;
}

void bound_by_group(Capacity& left, const std::string& folder, const GroupFiles& files) {
  const std::optional<size_t> limit = read_number(folder + files.limit);
  if (!limit || *limit > SIZE_MAX / 4) return;
  size_t used = read_number(folder + files.usage).value_or(0);
  for (const char* key : files.cache) {
    used -= std::min(used, read_number(folder + "memory.stat", key).value_or(0));
  }
  left = {std::min(left.free, *limit - std::min(*limit, used)), std::min(left.total, *limit)};
}

}  // namespace

Capacity memory_left(const std::string& root) {
  const auto from_meminfo = [&](const char* key) {
    return read_number(root + "/proc/meminfo", key).value_or(SIZE_MAX / 1024) * 1024;
  };
  Capacity left{from_meminfo("MemAvailable:"), from_meminfo("MemTotal:")};
  std::ifstream groups(root + "/proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    for (const GroupFiles& files : kGroupVersions) {
      const size_t at = line.find(std::string(files.controller) + "/");
      if (at == std::string::npos) continue;
      // Every ancestor limits it too, and a container sees its own group as the topmost.
      std::string path = line.substr(line.find('/', at));
      if (path == "/") path.clear();
      for (;; path.resize(path.rfind('/'))) {
        bound_by_group(left, root + files.mount + path + "/", files);
        if (path.empty()) break;
      }
    }
  }
  return left;
}

}  // namespace ipcrc
