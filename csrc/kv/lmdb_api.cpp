#include "kv/lmdb_api.h"

#include <dlfcn.h>

namespace ipcrc::kv::mdb {
namespace {

bool load_with_prefix(void* library, const std::string& prefix) {
  const auto find = [&]<class Function>(Function*& function, const char* name) {
    function = reinterpret_cast<Function*>(::dlsym(library, (prefix + name).c_str()));
    return function != nullptr;
  };
  const char* (*version)(int* major, int* minor, int* patch);
  if (!find(version, "version")) return false;
  int major, minor, patch;
  version(&major, &minor, &patch);
  // LMDB 1.0 has another file format.
  if (major != 0 || minor != 9) return false;

  Api found;
  const bool whole =
      find(found.env_create, "env_create") && find(found.env_set_mapsize, "env_set_mapsize") &&
      find(found.env_open, "env_open") && find(found.env_get_fd, "env_get_fd") &&
      find(found.env_info, "env_info") && find(found.env_stat, "env_stat") &&
      find(found.env_close, "env_close") && find(found.txn_begin, "txn_begin") &&
      find(found.txn_id, "txn_id") && find(found.txn_commit, "txn_commit") &&
      find(found.txn_abort, "txn_abort") && find(found.dbi_open, "dbi_open") &&
      find(found.get, "get") && find(found.put, "put") && find(found.del, "del") &&
      find(found.cursor_open, "cursor_open") && find(found.cursor_get, "cursor_get") &&
      find(found.cursor_close, "cursor_close") && find(found.strerror, "strerror");
  if (whole) api = found;
  return whole;
}

}  // namespace

bool load(const std::string& library) {
  if (api.env_create != nullptr) return true;
  void* handle = ::dlopen(library.c_str(), RTLD_NOW | RTLD_LOCAL);
  // From version 3 the package has both LMDB 0.9 and 1.0, each under a prefix of its own.
  return handle && (load_with_prefix(handle, "mdb09_") || load_with_prefix(handle, "mdb_"));
}

}  // namespace ipcrc::kv::mdb
