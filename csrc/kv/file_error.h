// What goes wrong with a table's files. torch_ipcrc/kv/_errors.py words it for the user.
#pragma once

#include <cerrno>
#include <string>

namespace ipcrc::kv {

struct FileError {
  // An errno, or 0 if the file is damaged. ENOENT: the table has moved. EBADF: it is closed.
  int code;
  std::string path;
  // Of a damaged file: the rest of a sentence that begins with its path.
  std::string damage = {};

  // Whether closing other shards may cure it.
  bool is_shortage() const { return code == EMFILE || code == ENOMEM; }
};

}  // namespace ipcrc::kv
