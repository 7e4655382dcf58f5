#include "torch/compat/cuda_settings.h"

#include <c10/core/AllocatorConfig.h>

#include <algorithm>
#include <cstdlib>

namespace ipcrc {
namespace {

using AllocatorConfig = c10::CachingAllocator::AcceleratorAllocatorConfig;

// Set once, under the GIL, before the hook is.
void (*hear_expandable)(bool) = nullptr;
// Relaxed: it orders nothing.
std::atomic<bool> expandable_was_said = false;

void listen_to(std::string settings) {
  std::erase_if(settings, [](unsigned char letter) { return std::isspace(letter); });
  constexpr std::string_view kKey = "expandable_segments:";
  const size_t at = settings.rfind(kKey);
  if (at == settings.npos || hear_expandable == nullptr) return;
  expandable_was_said.store(true, std::memory_order_relaxed);
  hear_expandable(!std::string_view(settings).substr(at + kKey.size()).starts_with("False"));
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
  listen_to(AllocatorConfig::last_allocator_settings());
  if (!settings_hook_check.passes()) return;
  auto& hook = AllocatorConfig::getConfigParserHook();
  hook = [stock = hook](const std::string& settings) {
    stock(settings);
    listen_to(settings);
  };
}

void read_expandable_segments_again() {
  if (expandable_was_said.load(std::memory_order_relaxed)) return;
  listen_to(AllocatorConfig::last_allocator_settings());
  for (const char* variable : {"PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"}) {
    const char* settings = std::getenv(variable);
    if (settings != nullptr && !expandable_was_said.load(std::memory_order_relaxed))
      return listen_to(settings);
  }
}

}  // namespace ipcrc
