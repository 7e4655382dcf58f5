#include "torch/compat/check.h"

#include <memory>

namespace ipcrc {

const Check::Failure& Check::run_probe() {
  auto result = std::make_unique<Failure>();
  try {
    *result = probe_();
  } catch (const std::exception& error) {
    *result = error.what();
  }
  const Failure* earlier = nullptr;
  const bool first =
      failure_.compare_exchange_strong(earlier, result.get(), std::memory_order_acq_rel);
  return first ? *result.release() : *earlier;
}

}  // namespace ipcrc
