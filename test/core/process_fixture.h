// A runtime with a test driver of its own, standing in for a process. Several in one test talk over
// real sockets and real shared memory. Kills need real processes, and are tested from Python.
#pragma once

#include "eventually.h"
#include "ipc/node.h"
#include "runtime/allocate.h"
#include "runtime/graphs.h"
#include "runtime/reclaim.h"
#include "runtime/sleep.h"
#include "test_driver.h"

namespace ipcrc {

class Process final : private Platform {
 public:
  static constexpr Duration kTimeout = std::chrono::seconds(20);

  explicit Process(SharingSettings settings = {}) : runtime(*this, {std::move(settings)}) {}

  Heap& heap() { return runtime.heap(gpu); }

  Address make(uint64_t value, size_t size = 2 * kMiB) {
    const Address address = allocate(runtime, heap(), size, stream);
    // Atomic, since ThreadSanitizer can't see an ordering that goes through two mappings of a
    // table.
    reinterpret_cast<Word&>(word_at(address)).store(value);
    return address;
  }

  Message send(Address address, uint32_t reads = 1, std::optional<Duration> ttl = {},
               size_t size = 8) {
    const Node::Outgoing outgoing[] = {{{address, size}, &gpu}};
    const Message message = node.send(outgoing, reads, ttl).at(0);
    return Message::decode(message.encode_handle(), message.delivery.encode());
  }

  std::unique_ptr<HoldRef> open(const Message& message, std::optional<int> device_index = {}) {
    return std::move(node.open({&message, 1}, kTimeout, device_index).at(0));
  }

  size_t sleep(bool keep = true, const Region& region = kDefaultRegion) {
    const SleepOrder order{&region, keep};
    return sleep_regions(runtime, heaps_that_can_sleep(runtime), {&order, 1}).released_bytes;
  }
  void wake(const Region& region = kDefaultRegion) {
    const Region* const one = &region;
    wake_regions(runtime, heaps_that_can_sleep(runtime), {&one, 1});
  }

  // These two only look. What changes them is the service thread, or the test.
  size_t allocated() { return heap().statistics().read()(Gauge::kAllocatedBytes).current; }
  size_t imported() { return node.holder().imported_bytes(gpu); }

  size_t allocated_after_collect() {
    collect(runtime);
    return allocated();
  }

  TestDriver gpu{64 * kGiB, 0, 1};
  TestDriver other_gpu{64 * kGiB, 1, 2};
  // The current stream of every thread.
  StreamHandle& stream = gpu.current_stream;
  bool& stream_lasts = gpu.current_stream_lasts;
  Runtime runtime;
  Node& node = runtime.node();

 private:
  Driver* find_driver(const Uuid& device) override {
    return device == gpu.uuid() ? &gpu : device == other_gpu.uuid() ? &other_gpu : nullptr;
  }
  Driver& driver_at(int index) override { return index == 0 ? gpu : other_gpu; }
};

inline uint64_t& word_in(const std::unique_ptr<HoldRef>& ref) {
  return word_at(ref->bytes().start);
}

template <class Action>
std::optional<ShareError::Kind> error_of(Action action) {
  try {
    action();
    return std::nullopt;
  } catch (const ShareError& error) {
    return error.kind();
  }
}

}  // namespace ipcrc
