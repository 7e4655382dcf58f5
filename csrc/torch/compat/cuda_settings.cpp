#include "torch/compat/cuda_settings.h"

#include <c10/core/AllocatorConfig.h>

#include <algorithm>
#include <cstdlib>

namespace ipcrc {
namespace {

using AllocatorConfig = c10::CachingAllocator::AcceleratorAllocatorConfig;

// These two are set once, under the GIL, before the hook is.
void (*hear_expandable)(bool) = nullptr;
std::string environment_at_import;
// Relaxed: it orders nothing.
std::atomic<bool> was_said_in_a_call = false;

// PyTorch reads only the first of these that is set.
std::string settings_in_environment() {
  for (const char* variable : {"PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"}) {
    if (const char* settings = std::getenv(variable)) return settings;
  }
  return {};
}

// Returns whether they say anything of it.
bool listen_to(std::string settings) {
  std::erase_if(settings, [](unsigned char letter) { return std::isspace(letter); });
  constexpr std::string_view kKey = "expandable_segments:";
  const size_t at = settings.rfind(kKey);
  if (at == settings.npos || hear_expandable == nullptr) return false;
  hear_expandable(!std::string_view(settings).substr(at + kKey.size()).starts_with("False"));
  return true;
}

void listen_to_call(const std::string& settings) {
  if (listen_to(settings)) was_said_in_a_call.store(true, std::memory_order_relaxed);
}

// What PyTorch has parsed last is a call's, unless it is the environment's.
void listen_to_last_call() {
  const std::string last = AllocatorConfig::last_allocator_settings();
  if (last != environment_at_import) listen_to_call(last);
}

Check::Failure probe_settings_hook() {
  if (AllocatorConfig::getConfigParserHook()) return std::nullopt;
  return "c10 has no hook for the CUDA allocator's settings where this library can see it";
}

}  // namespace

constinit Check settings_hook_check{
    "the hook for the allocator's settings",
    "expandable_segments:False gives classic memory only if it is said before CUDA starts",
    &probe_settings_hook};

void follow_expandable_segments(void (*heard)(bool)) {
  hear_expandable = heard;
  listen_to(environment_at_import = settings_in_environment());
  listen_to_last_call();
  if (!settings_hook_check.passes()) return;
  auto& hook = AllocatorConfig::getConfigParserHook();
  hook = [stock = hook](const std::string& settings) {
    stock(settings);
    listen_to_call(settings);
  };
}

void read_expandable_segments_again() {
  listen_to_last_call();
  if (!was_said_in_a_call.load(std::memory_order_relaxed)) listen_to(settings_in_environment());
}

}  // namespace ipcrc
