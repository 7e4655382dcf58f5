#include "torch/allocator/stock_relay.h"

#include "torch/allocator/blocks.h"
#include "torch/compat/cuda_interfaces.h"
#include "torch/compat/versions.h"
#include "torch/devices.h"

namespace ipcrc {
namespace {

class StockRelay final : public cca::CUDAAllocator {
 public:
  explicit StockRelay(cca::CUDAAllocator& stock) : stock_(stock) {}

  void recordStream(const c10::DataPtr& data, c10::cuda::CUDAStream stream) override {
    if (!record_stream_if_ours(data, stream)) stock_.recordStream(data, stream);
  }
  void emptyCache(c10::MempoolId_t pool) override {
    empty_cache(pool);
    stock_.emptyCache(pool);
  }
  void enablePeerAccess(c10::DeviceIndex device, c10::DeviceIndex home) override {
    stock_.enablePeerAccess(device, home);
    driver_at(home).add_peer(driver_at(device));
  }
  void beginAllocateToPool(c10::DeviceIndex device, c10::MempoolId_t pool,
                           std::function<bool(cudaStream_t)> filter) override {
    stock_.beginAllocateToPool(device, pool, filter);
    begin_route(device, pool, std::move(filter));
  }
  void endAllocateToPool(c10::DeviceIndex device, c10::MempoolId_t pool) override {
    end_route(device, pool);
    stock_.endAllocateToPool(device, pool);
  }
  void createOrIncrefPool(c10::DeviceIndex device, c10::MempoolId_t pool,
                          std::shared_ptr<CUDAAllocator> source) override {
    stock_.createOrIncrefPool(device, pool, std::move(source));
    cuda_heap(device).private_pools().retain(pool, {.fixed = true});
  }
  void releasePool(c10::DeviceIndex device, c10::MempoolId_t pool) override {
    release_pool(device, pool);
    stock_.releasePool(device, pool);
  }
  cudaError_t memcpyAsync(void* to, int to_device, const void* from, int from_device, size_t size,
                          cudaStream_t stream, bool peer_access) override {
    if (to_device != from_device && !peer_access) {
      return copy_mapped(to, to_device, from, from_device, size, stream, peer_access);
    }
    return stock_.memcpyAsync(to, to_device, from, from_device, size, stream, peer_access);
  }

  // The rest is only passed on.
  c10::DataPtr allocate(size_t size) override { return stock_.allocate(size); }
  c10::DeleterFnPtr raw_deleter() const override { return stock_.raw_deleter(); }
  bool is_simple_data_ptr(const c10::DataPtr& data) const override {
    return stock_.is_simple_data_ptr(data);
  }
  void copy_data(void* to, const void* from, size_t size) const override {
    stock_.copy_data(to, from, size);
  }
  void* raw_alloc(size_t size) override { return stock_.raw_alloc(size); }
  void* raw_alloc_with_stream(size_t size, cudaStream_t stream) override {
    return stock_.raw_alloc_with_stream(size, stream);
  }
  void raw_delete(void* pointer) override { stock_.raw_delete(pointer); }
  void init(int devices) override { stock_.init(devices); }
  bool initialized() override { return stock_.initialized(); }
  std::string name() override { return stock_.name(); }
  void enable(bool value) override { stock_.enable(value); }
  bool isEnabled() const override { return stock_.isEnabled(); }
  double getMemoryFraction(c10::DeviceIndex device) override {
    return stock_.getMemoryFraction(device);
  }
  void setMemoryFraction(double fraction, c10::DeviceIndex device) override {
    stock_.setMemoryFraction(fraction, device);
  }
  std::vector<cca::StreamSegmentSize> getExpandableSegmentSizes(c10::DeviceIndex device) override {
    return stock_.getExpandableSegmentSizes(device);
  }
  void cacheInfo(c10::DeviceIndex device, size_t* largest) override {
    stock_.cacheInfo(device, largest);
  }
  void* getBaseAllocation(void* pointer, size_t* size) override {
    return stock_.getBaseAllocation(pointer, size);
  }
  cca::DeviceStats getDeviceStats(c10::DeviceIndex device) override {
    return stock_.getDeviceStats(device);
  }
  void resetAccumulatedStats(c10::DeviceIndex device) override {
    stock_.resetAccumulatedStats(device);
  }
  void resetPeakStats(c10::DeviceIndex device) override { stock_.resetPeakStats(device); }
  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex device) override {
    return stock_.getMemoryInfo(device);
  }
  cca::SnapshotInfo snapshot(c10::MempoolId_t pool, bool traces) override {
    return stock_.snapshot(pool, traces);
  }
  int getPoolUseCount(c10::DeviceIndex device, c10::MempoolId_t pool) override {
    return stock_.getPoolUseCount(device, pool);
  }
  void setUseOnOOM(c10::DeviceIndex device, c10::MempoolId_t pool, bool use) override {
    stock_.setUseOnOOM(device, pool, use);
  }
  void setNoSplit(c10::DeviceIndex device, c10::MempoolId_t pool) override {
    stock_.setNoSplit(device, pool);
  }
  bool checkPoolLiveAllocations(c10::DeviceIndex device, c10::MempoolId_t pool,
                                const std::unordered_set<void*>& expected) override {
    return stock_.checkPoolLiveAllocations(device, pool, expected);
  }
  std::shared_ptr<cca::AllocatorState> getCheckpointState(c10::DeviceIndex device,
                                                          c10::MempoolId_t pool) override {
    return stock_.getCheckpointState(device, pool);
  }
  cca::CheckpointDelta setCheckpointPoolState(c10::DeviceIndex device,
                                              std::shared_ptr<cca::AllocatorState> state) override {
    return stock_.setCheckpointPoolState(device, std::move(state));
  }
  cca::ShareableHandle shareIpcHandle(void* pointer) override {
    return stock_.shareIpcHandle(pointer);
  }
  std::shared_ptr<void> getIpcDevPtr(std::string handle) override {
    return stock_.getIpcDevPtr(std::move(handle));
  }
  bool isHistoryEnabled() override { return stock_.isHistoryEnabled(); }
  void recordHistory(bool enabled, cca::CreateContextFn recorder, size_t most_entries,
                     cca::RecordContext when, bool clear,
                     const std::vector<std::string>& skipped) override {
    stock_.recordHistory(enabled, recorder, most_entries, when, clear, skipped);
  }
  void recordAnnotation(const std::vector<std::pair<std::string, std::string>>& fields) override {
    stock_.recordAnnotation(fields);
  }
  void pushCompileContext(std::string& context) override { stock_.pushCompileContext(context); }
  void popCompileContext() override { stock_.popCompileContext(); }
  void setUserMetadata(const std::string& text) override { stock_.setUserMetadata(text); }
  std::string getUserMetadata() override { return stock_.getUserMetadata(); }
  void attachOutOfMemoryObserver(cca::OutOfMemoryObserver observer) override {
    stock_.attachOutOfMemoryObserver(std::move(observer));
  }
  void attachAllocatorTraceTracker(cca::AllocatorTraceTracker tracker) override {
    stock_.attachAllocatorTraceTracker(std::move(tracker));
  }
#if IPCRC_HAS_OOM_REJECTION
  void attachOomRejectionObserver(cca::OomRejectionObserver observer) override {
    stock_.attachOomRejectionObserver(std::move(observer));
  }
#endif
#if IPCRC_HAS_CONTEXT_FOR_POINTER
  std::shared_ptr<c10::GatheredContext> getContextForPointer(const void* pointer) override {
    return stock_.getContextForPointer(pointer);
  }
#endif
#if IPCRC_HAS_CAPTURE_NOTICES
  void markCaptureBegin(c10::DeviceIndex device) override { stock_.markCaptureBegin(device); }
  void markCaptureEnd(c10::DeviceIndex device) override { stock_.markCaptureEnd(device); }
#endif
#if IPCRC_HAS_ALLOCATE_WITH_ADDRESS
  c10::DataPtr allocateWithAddress(size_t size, void* address) override {
    return stock_.allocateWithAddress(size, address);
  }
#endif
#if IPCRC_HAS_MEMORY_ANNOTATIONS
  bool supportsUserMetadata() override { return stock_.supportsUserMetadata(); }
  void annotateMemory(const void* pointer, const std::string& text) override {
    stock_.annotateMemory(pointer, text);
  }
#endif
#if IPCRC_HAS_CAPTURE_QUERY
  bool isCaptureContext(c10::DeviceIndex device) override {
    return stock_.isCaptureContext(device);
  }
#endif
#if IPCRC_HAS_SEGMENT_RESTORE
  void restoreExpandableSegment(c10::DeviceIndex device, cudaStream_t stream, c10::MempoolId_t pool,
                                bool is_small, size_t address, size_t reserved, size_t granularity,
                                cca::Expandable_Segments_Handle_Type handle_type,
                                const std::vector<std::pair<size_t, size_t>>& mapped) override {
    stock_.restoreExpandableSegment(device, stream, pool, is_small, address, reserved, granularity,
                                    handle_type, mapped);
  }
#endif
#if IPCRC_HAS_ALLOCATION_STREAM
  std::optional<c10::AllocationStreamInfo> allocation_stream_info(
      const void* pointer) const override {
    return stock_.allocation_stream_info(pointer);
  }
#endif

 private:
  cca::CUDAAllocator& stock_;
};

}  // namespace

void install_relay() {
  if (allocator_interface_check.passes()) put_in_charge(*new StockRelay(*cca::get()));
}

}  // namespace ipcrc
