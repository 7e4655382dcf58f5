// An assumption about PyTorch's internals that the compiler can't verify.
#pragma once

#include <atomic>
#include <optional>
#include <string>

namespace ipcrc {

// The feature that depends on the assumption asks passes() before it acts. Thread-safe, and without
// a lock that a fork could catch held: threads that race each run the probe, and the first counts.
class Check {
 public:
  // Why the assumption is wrong, or nothing if it is right.
  using Failure = std::optional<std::string>;
  // It changes nothing, needs no GPU, and makes no CUDA context.
  using Probe = Failure (*)();

  constexpr Check(const char* subject, const char* loss, Probe probe)
      : subject(subject), loss(loss), probe_(probe) {}

  bool passes() { return !failure(); }
  const Failure& failure() {
    // Acquire: pairs with the releases in run_probe() and fail().
    const Failure* known = failure_.load(std::memory_order_acquire);
    return known ? *known : run_probe();
  }
  void fail(std::string reason) {
    failure_.store(new Failure(std::move(reason)), std::memory_order_release);
  }

  const char* const subject;
  // What the program goes without if the check fails.
  const char* const loss;

 private:
  const Failure& run_probe();

  const Probe probe_;
  // Null until the probe has run. Never freed, since references to it are handed out.
  std::atomic<const Failure*> failure_ = nullptr;
};

}  // namespace ipcrc
