#include "memory/mapped_memory.h"

#include <atomic>

namespace ipcrc {
namespace {

// Descriptors that imports keep, in the whole process. Relaxed: it orders nothing.
std::atomic<size_t> kept_descriptors = 0;

bool take_from(DescriptorBudget budget) {
  const size_t most = descriptor_limit() / 4 * static_cast<size_t>(budget);
  if (kept_descriptors.fetch_add(1, std::memory_order_relaxed) < most) return true;
  kept_descriptors.fetch_sub(1, std::memory_order_relaxed);
  return false;
}

void unmap_granted(Driver& driver, Range range) noexcept {
  driver.forget_grant(range);
  driver.unmap(range);
}

class MappedBacking final : public Backing {
 public:
  MappedBacking(Driver& driver, Driver::Handle handle) : driver_(driver), handle_(handle) {}
  ~MappedBacking() override { driver_.release(handle_); }

  void map(Range range) override {
    driver_.map(range, handle_);
    try {
      driver_.grant(range);
    } catch (...) {
      driver_.unmap(range);
      throw;
    }
  }
  void unmap(Range range) noexcept override { unmap_granted(driver_, range); }
  bool can_export() const override { return true; }
  Descriptor export_file() const override { return driver_.export_handle(handle_); }

 private:
  Driver& driver_;
  const Driver::Handle handle_;
};

class ImportedBacking final : public Backing {
 public:
  ImportedBacking(Driver& driver, Descriptor file, DescriptorBudget budget)
      : driver_(driver), file_(std::move(file)), in_budget_(take_from(budget)) {}
  ~ImportedBacking() override {
    if (in_budget_) kept_descriptors.fetch_sub(1, std::memory_order_relaxed);
  }

  // The handle goes at once: the mapping keeps the memory, and on the host a handle is a
  // descriptor.
  void map(Range range) override {
    MappedBacking(driver_, driver_.import_handle(file_)).map(range);
    if (!in_budget_) file_ = {};
  }
  void unmap(Range range) noexcept override { unmap_granted(driver_, range); }
  bool can_export() const override { return in_budget_; }
  Descriptor export_file() const override {
    return in_budget_ ? Descriptor::duplicate(file_.get()) : Descriptor();
  }

 private:
  Driver& driver_;
  Descriptor file_;
  const bool in_budget_;
};

}  // namespace

std::unique_ptr<Backing> MappedMemory::create(size_t size) {
  const std::optional<Driver::Handle> handle = driver_.create(size);
  return handle ? std::make_unique<MappedBacking>(driver_, *handle) : nullptr;
}

std::unique_ptr<Backing> import_backing(Driver& driver, Descriptor file, DescriptorBudget budget) {
  return std::make_unique<ImportedBacking>(driver, std::move(file), budget);
}

void forget_imports_after_fork() noexcept {
  kept_descriptors.store(0, std::memory_order_relaxed);
}

}  // namespace ipcrc
