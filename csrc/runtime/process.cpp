#include "runtime/process.h"

#include "os/context_lock.h"
#include "os/fork.h"

namespace ipcrc {
namespace {

// Set at import, and never destroyed.
const Settings* process_settings = nullptr;
std::unique_ptr<Platform> (*make_process_platform)() = nullptr;

struct ProcessRuntime {
  const std::unique_ptr<Platform> platform = make_process_platform();
  Runtime runtime{*platform, *process_settings};
};

PerProcess<ProcessRuntime> process_runtime;

void start_afresh_after_fork() noexcept {
  if (!process_runtime.forget()) return;
  Descriptor::close_all_after_fork();
  forget_imports_after_fork();
  Arena::forget_all_after_fork();
}

constexpr ForkHandlers kLeavingContexts{.in_child = &leave_contexts_after_fork};
constexpr ForkHandlers kStartingAfresh{.in_child = &start_afresh_after_fork};

}  // namespace

void configure_runtime(Settings settings, std::unique_ptr<Platform> (*make_platform)()) {
  process_settings = new Settings(std::move(settings));
  make_process_platform = make_platform;
  // From the import on: a worker may be forked long before anything is shared.
  on_fork(ForkStage::kContexts, kLeavingContexts);
  on_fork(ForkStage::kRuntime, kStartingAfresh);
}

Runtime& runtime() {
  return process_runtime.get_or([] { return std::make_unique<ProcessRuntime>(); }).runtime;
}

Runtime* find_runtime() {
  ProcessRuntime* made = process_runtime.get();
  return made ? &made->runtime : nullptr;
}

}  // namespace ipcrc
