#include "os/fork.h"

#include <pthread.h>

#include <array>
#include <atomic>

namespace ipcrc {
namespace {

constexpr auto kForkStages = static_cast<size_t>(ForkStage::kCount);

// Release in on_fork(), and acquire in before_fork().
std::array<std::atomic<const ForkHandlers*>, kForkStages> fork_handlers;
// A stage that another thread adds in the middle of a fork takes no part in it.
thread_local std::array<const ForkHandlers*, kForkStages> handlers_of_this_fork;

void before_fork() noexcept {
  for (size_t stage = kForkStages; stage-- > 0;) {
    const ForkHandlers* handlers = fork_handlers[stage].load(std::memory_order_acquire);
    handlers_of_this_fork[stage] = handlers;
    if (handlers != nullptr && handlers->before != nullptr) handlers->before();
  }
}

template <ForkHandlers::Handler ForkHandlers::* kSide>
void after_fork() noexcept {
  for (const ForkHandlers* handlers : handlers_of_this_fork) {
    if (handlers != nullptr && handlers->*kSide != nullptr) (handlers->*kSide)();
  }
}

[[maybe_unused]] const int fork_registration = ::pthread_atfork(
    &before_fork, &after_fork<&ForkHandlers::in_parent>, &after_fork<&ForkHandlers::in_child>);

}  // namespace

void on_fork(ForkStage stage, const ForkHandlers& handlers) {
  fork_handlers[static_cast<size_t>(stage)].store(&handlers, std::memory_order_release);
}

}  // namespace ipcrc
