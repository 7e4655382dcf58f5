#include "torch/compat/cuda_process_group.h"

#include <dlfcn.h>
#include <execinfo.h>

#include <algorithm>
#include <memory>
#include <span>
#include <string_view>

#include "torch/compat/versions.h"

namespace ipcrc {
namespace {

// c10d::nccl2::* and c10d::ProcessGroupNCCL::*.
bool is_process_group_symbol(std::string_view mangled) {
  return mangled.starts_with("_ZN4c10d5nccl2") || mangled.starts_with("_ZN4c10d16ProcessGroupNCCL");
}

Check::Failure probe_process_group() {
  if (!IPCRC_TORCH_FROM(14)) return std::nullopt;
  const std::unique_ptr<void, int (*)(void*)> library(
      ::dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD), &::dlclose);
  if (!library) return "libtorch_cuda.so is not loaded";
  const bool has_nccl = ::dlsym(library.get(), "ncclCommRegister") != nullptr;
  if (has_nccl && !::dlsym(library.get(), "_ZN4c10d5nccl216ProcessGroupNCCL16attachMemoryHookEv")) {
    return "PyTorch doesn't export c10d::nccl2::ProcessGroupNCCL::attachMemoryHook()";
  }
  return std::nullopt;
}

}  // namespace

constinit Check process_group_check{
    "how NCCL's process group follows segments",
    "NCCL may keep a registration of memory that has gone, unless you set "
    "TORCH_IPCRC_FIXED_SEGMENTS=1",
    &probe_process_group};

// The hooks themselves are not exported, so the nearest exported function of their library decides.
// That can't mistake another caller for a group, so it is worth trying even if the check has
// failed.
bool is_nccl_process_group(const void* caller) {
  void* addresses[16];
  const std::span stack(addresses, ::backtrace(addresses, std::size(addresses)));
  const void* library = nullptr;
  for (auto frame = std::ranges::find(stack, caller); frame != stack.end(); ++frame) {
    Dl_info info;
    // A call may be the last instruction of its function.
    if (::dladdr(static_cast<char*>(*frame) - 1, &info) == 0) return false;
    if (library != nullptr && info.dli_fbase != library) return false;
    library = info.dli_fbase;
    if (info.dli_sname != nullptr) return is_process_group_symbol(info.dli_sname);
  }
  return false;
}

}  // namespace ipcrc
