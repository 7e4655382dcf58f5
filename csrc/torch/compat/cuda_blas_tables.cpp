// ATen/cuda/CUDAContextLight.h declares the tables, but it needs the headers of cuBLAS, cuSPARSE
// and cuSOLVER, which many machines lack. So we declare them again, and use our declaration only if
// that header's text says the same.
#include "torch/compat/cuda_blas_tables.h"

#include <c10/util/env.h>

#include <fstream>
#include <map>
#include <shared_mutex>

// Weak, so that the library loads without them. A build of PyTorch may have cuBLAS inside it.
extern "C" {
// The results are cublasStatus_t.
[[gnu::weak]] C10_IMPORT int cublasGetStream_v2(void* handle, void** stream);
[[gnu::weak]] C10_IMPORT int cublasSetStream_v2(void* handle, void* stream);
[[gnu::weak]] C10_IMPORT int cublasSetWorkspace_v2(void* handle, void* workspace, size_t size);
}

namespace at::cuda {

struct WorkspaceMapWithMutex;
[[gnu::weak]] C10_IMPORT WorkspaceMapWithMutex& cublas_handle_stream_to_workspace();
[[gnu::weak]] C10_IMPORT WorkspaceMapWithMutex& cublaslt_handle_stream_to_workspace();
[[gnu::weak]] C10_IMPORT void clearCublasWorkspaces();
[[gnu::weak]] C10_IMPORT bool isCUDABlasWorkspaceCachingEnabled();

}  // namespace at::cuda

namespace ipcrc {
namespace {

// The key is a handle and a stream.
template <class Value>
struct BlasTable {
  std::map<std::tuple<void*, void*>, Value> map;
  std::shared_mutex mutex;
};

// From 2.13 on an entry has its workspace's size.
using SizedData = std::pair<c10::DataPtr, size_t>;

const c10::DataPtr& data_of(const c10::DataPtr& value) {
  return value;
}
const c10::DataPtr& data_of(const SizedData& value) {
  return value.first;
}

const BlasEntry& our_entry(const auto& value) {
  return *static_cast<const BlasEntry*>(data_of(value).get_context());
}

// The result's deleters must run without the table's lock.
template <class Value>
auto extract_entries(BlasTableGetter getter, c10::DeleterFnPtr deleter,
                     const std::function<bool(Workspaces::Entry)>& stays) {
  auto& table = *static_cast<BlasTable<Value>*>(getter());
  decltype(table.map) removed;
  std::lock_guard lock(table.mutex);
  for (auto next = table.map.begin(); next != table.map.end();) {
    const auto entry = next++;
    if (data_of(entry->second).get_deleter() == deleter &&
        !stays(our_entry(entry->second).number)) {
      removed.insert(table.map.extract(entry));
    }
  }
  return removed;
}

// A handle has the workspace of the stream that it was last set to.
void detach_handle(void* handle, void* stream, bool stream_lasts) {
  void* current = nullptr;
  if (cublasGetStream_v2 == nullptr || cublasGetStream_v2(handle, &current) != 0) return;
  if (current != stream) return;
  // Setting a stream restores cuBLAS's own workspace, but may touch the stream.
  stream_lasts ? cublasSetStream_v2(handle, stream) : cublasSetWorkspace_v2(handle, nullptr, 0);
}

template <class Value>
void filter_entries_as(c10::DeleterFnPtr deleter, Workspaces::Thread caller,
                       const std::function<bool(Workspaces::Entry)>& stays) {
  const auto [blas, blas_lt] = blas_table_getters();
  for (const auto& [key, value] : extract_entries<Value>(blas, deleter, stays)) {
    const auto [handle, stream] = key;
    const BlasEntry& ours = our_entry(value);
    if (ours.thread == caller) detach_handle(handle, stream, ours.stream_lasts);
  }
  extract_entries<Value>(blas_lt, deleter, stays);
}

template <class Value>
std::vector<Address> list_workspaces_as(c10::DeleterFnPtr deleter) {
  std::vector<Address> workspaces;
  for (const BlasTableGetter getter : blas_table_getters()) {
    auto& table = *static_cast<BlasTable<Value>*>(getter());
    std::shared_lock lock(table.mutex);
    for (const auto& [key, value] : table.map) {
      if (data_of(value).get_deleter() == deleter)
        workspaces.push_back(address_of(data_of(value).get()));
    }
  }
  return workspaces;
}

struct BlasTableAccess {
  decltype(&filter_blas_entries) filter;
  decltype(&list_blas_workspaces) list;
};

template <class Value>
constexpr BlasTableAccess kAccessAs{&filter_entries_as<Value>, &list_workspaces_as<Value>};

std::string& torch_include_folder() {
  static auto& folder = *new std::string;
  return folder;
}

// The one for this build's layout. Relaxed: the check that sets it publishes it.
std::atomic<const BlasTableAccess*> access_for_layout = nullptr;

// Without line comments and white space.
std::string bare_text(std::istream& source) {
  std::string text;
  for (std::string line; std::getline(source, line);) text += line.substr(0, line.find("//"));
  std::erase_if(text, [](unsigned char letter) { return std::isspace(letter); });
  return text;
}

Check::Failure probe_blas_tables() {
  if (std::ranges::count(blas_table_getters(), nullptr) > 0 || !at::cuda::clearCublasWorkspaces) {
    return "PyTorch doesn't export them";
  }
  const std::string path = torch_include_folder() + "/ATen/cuda/CUDAContextLight.h";
  std::ifstream file(path);
  if (!file) return path + ", which declares them, can't be read";
  const std::string header = bare_text(file);
  const auto has = [&](const std::string& text) { return header.find(text) != header.npos; };
  const auto declares_tables_of = [&](const std::string& value) {
    return has("structWorkspaceMapWithMutex{std::map<std::tuple<void*,void*>," + value +
               ">map;std::shared_mutexmutex;};") &&
           has("WorkspaceMapWithMutex&cublas_handle_stream_to_workspace();") &&
           has("WorkspaceMapWithMutex&cublaslt_handle_stream_to_workspace();");
  };
  if (declares_tables_of("at::DataPtr")) {
    access_for_layout.store(&kAccessAs<c10::DataPtr>, std::memory_order_relaxed);
  } else if (declares_tables_of("std::pair<at::DataPtr,size_t>")) {
    access_for_layout.store(&kAccessAs<SizedData>, std::memory_order_relaxed);
  } else {
    return path + " declares them with a layout that torch_ipcrc doesn't know";
  }
  return std::nullopt;
}

}  // namespace

constinit Check blas_tables_check{"the layout of the tables of cuBLAS workspaces",
                                  "cuBLAS workspaces are left to PyTorch", &probe_blas_tables};

void set_torch_include_folder(std::string folder) {
  torch_include_folder() = std::move(folder);
}

bool pytorch_caches_workspaces() {
  // Calling that function would fix its answer, and the program may yet set the variable.
  return at::cuda::isCUDABlasWorkspaceCachingEnabled == nullptr ||
         c10::utils::check_env("TORCH_CUBLAS_WORKSPACE_CACHE") == true;
}

std::array<BlasTableGetter, 2> blas_table_getters() {
  // A reference is returned as a pointer is.
  const auto erased = [](auto* getter) {
    return reinterpret_cast<BlasTableGetter>(reinterpret_cast<void*>(getter));
  };
  return {erased(&at::cuda::cublas_handle_stream_to_workspace),
          erased(&at::cuda::cublaslt_handle_stream_to_workspace)};
}

void filter_blas_entries(c10::DeleterFnPtr deleter, Workspaces::Thread caller,
                         const std::function<bool(Workspaces::Entry)>& stays) {
  access_for_layout.load(std::memory_order_relaxed)->filter(deleter, caller, stays);
}

std::vector<Address> list_blas_workspaces(c10::DeleterFnPtr deleter) {
  return access_for_layout.load(std::memory_order_relaxed)->list(deleter);
}

void clear_blas_tables() {
  if (at::cuda::clearCublasWorkspaces != nullptr) at::cuda::clearCublasWorkspaces();
}

}  // namespace ipcrc
