// Memory from a driver's virtual memory calls. It can be mapped anywhere, at several addresses at
// once, and in other processes.
#pragma once

#include "driver/driver.h"
#include "memory/backing.h"

namespace ipcrc {

class MappedMemory final : public MemorySource {
 public:
  explicit MappedMemory(Driver& driver) : driver_(driver) {}

  bool is_shareable() const override { return true; }
  Capacity capacity() override { return driver_.capacity(); }
  size_t granularity() override { return driver_.granularity(); }
  std::unique_ptr<Backing> create(size_t size) override;

 private:
  Driver& driver_;
};

// How much of `ulimit -n` the descriptors of all imports may come to, in quarters.
enum class DescriptorBudget {
  // The descriptor might be of use, to forward the memory after its owner has ended.
  kOptional = 1,
  // A sleep or a publication depends on it.
  kNeeded = 3,
};

// Another process's mapped memory.
//
// A driver does not export what it has imported. So the backing keeps `file` in order to hand it
// on. Beyond the budget it does not, and can be mapped only once.
std::unique_ptr<Backing> import_backing(Driver& driver, Descriptor file,
                                        DescriptorBudget budget = DescriptorBudget::kOptional);

// A forked child has closed the descriptors that its parent's imports keep.
void forget_imports_after_fork() noexcept;

}  // namespace ipcrc
