// PyTorch's two tables of workspaces, for cuBLAS and cuBLASLt.
#pragma once

#include <c10/core/Allocator.h>

#include "cublas/workspaces.h"
#include "torch/compat/check.h"

namespace ipcrc {

// The folder of the headers that PyTorch was installed with. Set at import, before the check runs.
void set_torch_include_folder(std::string folder);
extern Check blas_tables_check;

// Whether PyTorch keeps workspaces in these tables. From 2.15 on, unless it is told to, each
// operation allocates a workspace and frees it again, which leaves nothing for us to improve.
bool pytorch_caches_workspaces();

// The functions that return the tables, each null if PyTorch doesn't export it.
using BlasTableGetter = void* (*)();
std::array<BlasTableGetter, 2> blas_table_getters();

// The context of each of our entries.
struct BlasEntry {
  Workspaces::Entry number;
  Workspaces::Thread thread;
  bool stream_lasts;
};

// Removes those of the entries with this deleter that `stays` refuses. A handle of `caller`'s that
// still points at such a workspace goes back to cuBLAS's own, since a program may keep a handle.
// blas_tables_check must have passed.
void filter_blas_entries(c10::DeleterFnPtr deleter, Workspaces::Thread caller,
                         const std::function<bool(Workspaces::Entry)>& stays);
// The workspaces that have this deleter. blas_tables_check must have passed.
std::vector<Address> list_blas_workspaces(c10::DeleterFnPtr deleter);
// Erases every entry, ours or not. PyTorch does that itself, so it needs no check.
void clear_blas_tables();

}  // namespace ipcrc
