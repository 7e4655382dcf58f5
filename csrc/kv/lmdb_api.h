// The part of LMDB's C interface that a table uses.
//
// The library is the one in the `lmdb` package, whose extension module exports it. That package
// ships no header, so the functions are declared here and looked up at run time. All of this is the
// same in every release of LMDB 0.9.
#pragma once

#include <sys/types.h>

#include <cstddef>
#include <string>

namespace ipcrc::kv::mdb {

struct Env;
struct Txn;
struct Cursor;
using Dbi = unsigned;

struct Val {
  size_t size;
  const void* data;
};

struct EnvInfo {
  void* fixed_address;
  size_t map_size, last_page, last_txn;
  unsigned max_readers, readers;
};

struct Stat {
  unsigned page_size, depth;
  size_t branch_pages, leaf_pages, overflow_pages, entries;
};

inline constexpr unsigned kNoSubdir = 0x4000, kNoSync = 0x10000, kReadOnly = 0x20000,
                          kNoLock = 0x400000, kNoReadahead = 0x800000;
inline constexpr int kNotFound = -30798, kMapFull = -30792, kMapResized = -30785;
enum CursorOp { kNext = 8, kSetKey = 16, kSetRange = 17 };

struct Api {
  int (*env_create)(Env**);
  int (*env_set_mapsize)(Env*, size_t);
  int (*env_open)(Env*, const char* path, unsigned flags, mode_t);
  int (*env_get_fd)(Env*, int*);
  int (*env_info)(Env*, EnvInfo*);
  int (*env_stat)(Env*, Stat*);
  void (*env_close)(Env*);
  int (*txn_begin)(Env*, Txn* parent, unsigned flags, Txn**);
  size_t (*txn_id)(Txn*);
  int (*txn_commit)(Txn*);
  void (*txn_abort)(Txn*);
  int (*dbi_open)(Txn*, const char* name, unsigned flags, Dbi*);
  int (*get)(Txn*, Dbi, Val* key, Val* value);
  int (*put)(Txn*, Dbi, Val* key, Val* value, unsigned flags);
  int (*del)(Txn*, Dbi, Val* key, Val* value);
  int (*cursor_open)(Txn*, Dbi, Cursor**);
  int (*cursor_get)(Cursor*, Val* key, Val* value, CursorOp);
  void (*cursor_close)(Cursor*);
  const char* (*strerror)(int);
};

// Filled by load(), before any table is opened.
inline Api api;

// False unless this shared library, or one that it needs, has LMDB 0.9. Once a call has succeeded,
// later ones change nothing.
bool load(const std::string& library);

}  // namespace ipcrc::kv::mdb
