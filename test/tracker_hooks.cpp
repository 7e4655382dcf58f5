// A hook that registers segments as that of PyTorch's NCCL process group does, which itself needs a
// GPU. It starts from a snapshot, and then follows SEGMENT_ALLOC and SEGMENT_FREE.
#include <c10/cuda/CUDACachingAllocator.h>

#include <map>

namespace {

namespace cca = c10::cuda::CUDACachingAllocator;

std::map<size_t, size_t> registered;
size_t events = 0;

void follow(const cca::TraceEntry& entry) {
  ++events;
  if (entry.action_ == cca::TraceEntry::SEGMENT_ALLOC) registered[entry.addr_] = entry.size_;
  if (entry.action_ == cca::TraceEntry::SEGMENT_FREE) registered.erase(entry.addr_);
}

void attach() {
  for (const auto& segment : cca::get()->snapshot({0, 0}, false).segments) {
    registered[segment.address] = segment.total_size;
  }
  cca::get()->attachAllocatorTraceTracker(&follow);
}

}  // namespace

namespace c10d::nccl2 {

void attachMemoryHook() {
  attach();
}

}  // namespace c10d::nccl2

extern "C" {

void attach_as_nccl() {
  c10d::nccl2::attachMemoryHook();
}

void attach_as_another_library() {
  attach();
}

size_t events_heard() {
  return events;
}

size_t registered_mib() {
  size_t bytes = 0;
  for (const auto& [address, size] : registered) bytes += size;
  return bytes >> 20;
}
}
