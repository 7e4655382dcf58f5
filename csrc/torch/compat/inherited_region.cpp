#include "torch/compat/inherited_region.h"

#include <ATen/ThreadLocalState.h>

namespace ipcrc {
namespace {

using ThreadObjects = at::impl::ThreadLocalPythonObjects;

// The deleter of the empty pointer.
struct RegionCarrier {
  void operator()(c10::SafePyObject*) const {}

  const Region* region;
};

const std::string& region_key() {
  static const auto& key = *new std::string("ipcrc.region");
  return key;
}

Check::Failure probe_inherited_region() {
  const at::ThreadLocalState before;
  const at::ThreadLocalStateGuard restore(before);
  set_inherited_region(&kDefaultRegion);
  const at::ThreadLocalState of_caller;
  set_inherited_region(nullptr);
  const at::ThreadLocalStateGuard as_autograd_does(of_caller);
  if (inherited_region() == &kDefaultRegion) return std::nullopt;
  return "at::ThreadLocalState doesn't carry its table of objects";
}

}  // namespace

constinit Check inherited_region_check{"the state that autograd's threads inherit",
                                       "a backward pass on a GPU allocates in the default region",
                                       &probe_inherited_region};

void set_inherited_region(const Region* region) {
  ThreadObjects::set(region_key(), {nullptr, RegionCarrier{region}});
}

const Region* inherited_region() {
  if (!ThreadObjects::contains(region_key())) return nullptr;
  const auto* carrier = std::get_deleter<RegionCarrier>(ThreadObjects::get(region_key()));
  return carrier ? carrier->region : nullptr;
}

}  // namespace ipcrc
