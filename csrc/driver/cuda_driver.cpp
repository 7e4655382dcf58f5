#include "driver/cuda_driver.h"

#include <fcntl.h>

#include <cstring>
#include <stdexcept>

#include "driver/cuda_api.h"
#include "driver/cuda_classic.h"
#include "os/mutex.h"

namespace ipcrc {
namespace {

// Relaxed: it points to code.
std::atomic<Streams::Current (*)(int index)> current_stream_of = nullptr;

class CudaDriver final : public Driver, private Streams {
 public:
  CudaDriver(const CudaApi& api, int index, CUdevice device, const Uuid& uuid)
      : Driver(index, uuid), api_(api), device_(device) {
    // An older driver refuses the question.
    int has = 0;
    with_fabric_ =
        api_.cuDeviceGetAttribute(&has, kHasFabricHandles, device_) == CUDA_SUCCESS && has;
  }

  Streams* streams() override { return this; }
  ClassicCalls* classic() override { return classic_.get(); }

  Capacity capacity() override {
    const Scope scope(*this);
    Capacity capacity{};
    api_.check(api_.cuMemGetInfo(&capacity.free, &capacity.total), "read the GPU's capacity");
    return capacity;
  }

  size_t granularity() override {
    const CUmemAllocationProp kind = extent_kind();
    size_t size = 0;
    api_.check(api_.cuMemGetAllocationGranularity(&size, &kind, CU_MEM_ALLOC_GRANULARITY_MINIMUM),
               "read the GPU's page size");
    return size;
  }

  // The calls on addresses and extents need no context. Making one for a GPU that this process only
  // imports from would cost that GPU hundreds of MiB.

  std::optional<Address> reserve(size_t size, size_t alignment) override {
    const Relaxed relaxed(api_);
    CUdeviceptr start = 0;
    const CUresult result = api_.cuMemAddressReserve(&start, size, alignment, 0, 0);
    if (result == CUDA_ERROR_OUT_OF_MEMORY) return std::nullopt;
    api_.check(result, "reserve GPU addresses");
    return start;
  }

  std::optional<Handle> create(size_t size) override {
    const Relaxed relaxed(api_);
    const CUmemAllocationProp kind = extent_kind();
    CUmemGenericAllocationHandle handle = 0;
    CUresult result = CUDA_ERROR_NOT_SUPPORTED;
    if (with_fabric_.load(std::memory_order_relaxed)) {
      CUmemAllocationProp both = kind;
      both.requestedHandleTypes =
          static_cast<CUmemAllocationHandleType>(kHandleType | kFabricHandle);
      result = api_.cuMemCreate(&handle, size, &both, 0);
    }
    if (result != CUDA_SUCCESS && result != CUDA_ERROR_OUT_OF_MEMORY) {
      result = api_.cuMemCreate(&handle, size, &kind, 0);
      if (result == CUDA_SUCCESS) with_fabric_.store(false, std::memory_order_relaxed);
    }
    if (result == CUDA_ERROR_OUT_OF_MEMORY) return std::nullopt;
    api_.check(result, "create GPU memory");
    return handle;
  }

  Descriptor export_handle(Handle handle) override {
    const Relaxed relaxed(api_);
    int fd = -1;
    api_.check(api_.cuMemExportToShareableHandle(&fd, handle, kHandleType, 0),
               "export GPU memory (is `ulimit -n` used up?)");
    ::fcntl(fd, F_SETFD, FD_CLOEXEC);
    return Descriptor(fd);
  }

  Handle import_handle(const Descriptor& file) override {
    const Relaxed relaxed(api_);
    CUmemGenericAllocationHandle handle = 0;
    void* fd = reinterpret_cast<void*>(static_cast<intptr_t>(file.get()));
    api_.check(api_.cuMemImportFromShareableHandle(&handle, fd, kHandleType), "import GPU memory");
    return handle;
  }

  void map(Range range, Handle handle) override {
    const Relaxed relaxed(api_);
    api_.check(api_.cuMemMap(range.start, range.size, 0, handle, 0), "map GPU memory");
  }

  // These fail only once the context is broken or gone, and the memory then goes with it.
  void unreserve(Range range) noexcept override {
    const Relaxed relaxed(api_);
    api_.cuMemAddressFree(range.start, range.size);
  }
  void release(Handle handle) noexcept override {
    const Relaxed relaxed(api_);
    api_.cuMemRelease(handle);
  }
  void unmap(Range range) noexcept override {
    const Relaxed relaxed(api_);
    api_.cuMemUnmap(range.start, range.size);
  }

  // Makes no context.
  bool is_current() const {
    const CUcontext current = current_context();
    return current != nullptr && current == context_;
  }

  void in_context(const std::function<void()>& action) {
    const Scope scope(*this);
    action();
  }

 private:
  static constexpr auto kHandleType = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
  // From CUDA 12.3, which older headers lack.
  static constexpr int kFabricHandle = 8;
  static constexpr auto kHasFabricHandles = static_cast<CUdevice_attribute>(128);

  // Relaxes the thread's capture mode, or a call could break a capture on some other stream.
  class Relaxed {
   public:
    explicit Relaxed(const CudaApi& api) : api_(api) {
      api_.cuThreadExchangeStreamCaptureMode(&mode_);
    }
    Relaxed(const Relaxed&) = delete;
    Relaxed& operator=(const Relaxed&) = delete;
    ~Relaxed() { api_.cuThreadExchangeStreamCaptureMode(&mode_); }

   private:
    const CudaApi& api_;
    CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
  };

  // The same, and makes the device's primary context current, on any thread.
  class Scope {
   public:
    explicit Scope(CudaDriver& driver) : Scope(driver.api_, driver.context()) {}
    // For undoing a call, which has made the context already.
    Scope(CudaDriver& driver, std::nothrow_t) : Scope(driver.api_, driver.context_) {}
    ~Scope() {
      if (previous_ != context_) api_.cuCtxSetCurrent(previous_);
    }

   private:
    Scope(const CudaApi& api, CUcontext context) : api_(api), relaxed_(api), context_(context) {
      api_.cuCtxGetCurrent(&previous_);
      if (previous_ != context_) api_.cuCtxSetCurrent(context_);
    }

    const CudaApi& api_;
    const Relaxed relaxed_;
    const CUcontext context_;
    CUcontext previous_ = nullptr;
  };

  static CUstream native(StreamHandle stream) { return static_cast<CUstream>(stream); }

  CUcontext current_context() const {
    CUcontext current = nullptr;
    api_.cuCtxGetCurrent(&current);
    return current;
  }

  CUcontext context() {
    std::call_once(context_once_, [this] {
      CUcontext primary = nullptr;
      api_.check(api_.cuDevicePrimaryCtxRetain(&primary, device_), "start the GPU");
      context_ = primary;
    });
    return context_;
  }

  bool has(CUdevice_attribute attribute) const {
    int value = 0;
    api_.check(api_.cuDeviceGetAttribute(&value, attribute, device_), "query the GPU");
    return value != 0;
  }

  CUmemAllocationProp extent_kind() const {
    if (!has(CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED)) {
      throw std::runtime_error("GPU " + std::to_string(index()) +
                               " can't export memory as file descriptors, which torch_ipcrc "
                               "needs. Set TORCH_IPCRC_AUTO_INSTALL=0 on this machine.");
    }
    CUmemAllocationProp kind{};
    kind.type = CU_MEM_ALLOCATION_TYPE_PINNED;
    kind.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
    kind.location.id = device_;
    kind.requestedHandleTypes = kHandleType;
    // cudaMalloc's memory can be registered with a network card, so ours must be too.
    kind.allocFlags.gpuDirectRDMACapable =
        has(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED);
    return kind;
  }

  void open_for_self(Range range) override {
    const Relaxed relaxed(api_);
    CUmemAccessDesc access{};
    access.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
    access.location.id = device_;
    access.flags = CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
    api_.check(api_.cuMemSetAccess(range.start, range.size, &access, 1), "open GPU memory");
  }

  bool can_reach(const Driver& home) override {
    if (home.index() == kHostIndex) return false;
    int can = 0;
    const CUdevice other = static_cast<const CudaDriver&>(home).device_;
    api_.check(api_.cuDeviceCanAccessPeer(&can, device_, other), "query peer access");
    return can != 0;
  }

  Current current() override { return current_stream_of.load(std::memory_order_relaxed)(index()); }

  bool in_other_context() override {
    const CUcontext current = current_context();
    if (current == nullptr || current == context_) return false;
    CUdevice device = 0;
    return api_.cuCtxGetDevice(&device) == CUDA_SUCCESS && device == device_ &&
           current != context();
  }

  State state(StreamHandle stream) override {
    const Scope scope(*this);
    CUstreamCaptureStatus capture = CU_STREAM_CAPTURE_STATUS_NONE;
    CUresult result = api_.cuStreamIsCapturing(native(stream), &capture);
    // The default stream can't be used while any blocking stream is capturing.
    if (result == CUDA_ERROR_STREAM_CAPTURE_IMPLICIT) return State::kCapturing;
    api_.check(result, "query a stream");
    if (capture != CU_STREAM_CAPTURE_STATUS_NONE) return State::kCapturing;
    result = api_.cuStreamQuery(native(stream));
    if (result == CUDA_ERROR_NOT_READY) return State::kBusy;
    api_.check(result, "query a stream");
    return State::kIdle;
  }

  bool is_capturing(StreamHandle stream) override {
    // The default stream can't be captured.
    if (stream == nullptr) return false;
    // After an error no capture can go on.
    CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
    api_.cuStreamIsCapturing(native(stream), &status);
    return status != CU_STREAM_CAPTURE_STATUS_NONE;
  }

  CaptureId capture_of(StreamHandle stream) override {
    if (!is_capturing(stream)) return kNoCapture;
    CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
    cuuint64_t id = 0;
    api_.cuStreamGetCaptureInfo_v2(native(stream), &status, &id, nullptr, nullptr, nullptr);
    if (status == CU_STREAM_CAPTURE_STATUS_NONE) return kNoCapture;
    return status == CU_STREAM_CAPTURE_STATUS_ACTIVE ? id : kBrokenCapture;
  }

  std::optional<std::vector<Node>> last_nodes(StreamHandle stream, CaptureId capture) override {
    if (!is_capturing(stream)) return std::nullopt;
    CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
    cuuint64_t id = 0;
    const CUgraphNode* nodes = nullptr;
    size_t count = 0;
    const CUresult result =
        api_.cuStreamGetCaptureInfo_v2(native(stream), &status, &id, nullptr, &nodes, &count);
    if (result != CUDA_SUCCESS || status != CU_STREAM_CAPTURE_STATUS_ACTIVE || id != capture) {
      return std::nullopt;
    }
    return std::vector<Node>(nodes, nodes + count);
  }

  std::vector<Node> nodes_before(Node node) override {
    const auto list = [&](CUgraphNode* nodes, uint64_t* data, size_t& count) {
      const auto of = static_cast<CUgraphNode>(node);
      return CUDA_SUCCESS == (api_.node_dependencies_with_data
                                  ? api_.node_dependencies_with_data(of, nodes, data, &count)
                                  : api_.node_dependencies(of, nodes, &count));
    };
    size_t count = 0;
    if (!list(nullptr, nullptr, count) || count == 0) return {};
    std::vector<CUgraphNode> nodes(count);
    std::vector<uint64_t> data(count);
    if (!list(nodes.data(), data.data(), count)) return {};
    return {nodes.begin(), nodes.end()};
  }

  void keep_in_graph(StreamHandle stream, std::shared_ptr<void> token) override {
    const Scope scope(*this);
    CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
    CUgraph graph = nullptr;
    api_.check(
        api_.cuStreamGetCaptureInfo_v2(native(stream), &status, nullptr, &graph, nullptr, nullptr),
        "find the graph that is being captured");
    // A capture that has failed makes no graph.
    if (status != CU_STREAM_CAPTURE_STATUS_ACTIVE) return;
    using Token = std::shared_ptr<void>;
    auto kept = std::make_unique<Token>(std::move(token));
    const auto destroy = [](void* dead) { delete static_cast<Token*>(dead); };
    CUuserObject object = nullptr;
    api_.check(
        api_.cuUserObjectCreate(&object, kept.get(), destroy, 1, CU_USER_OBJECT_NO_DESTRUCTOR_SYNC),
        "tie memory to a graph");
    kept.release();
    api_.check(api_.cuGraphRetainUserObject(graph, object, 1, CU_GRAPH_USER_OBJECT_MOVE),
               "tie memory to a graph");
  }

  StreamHandle create_stream() override {
    const Scope scope(*this);
    CUstream stream = nullptr;
    api_.check(api_.cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING), "create a stream");
    return stream;
  }

  void destroy_stream(StreamHandle stream) noexcept override {
    const Scope scope(*this, std::nothrow);
    api_.cuStreamDestroy(native(stream));
  }

  uint64_t id(StreamHandle stream) override {
    const Scope scope(*this);
    unsigned long long id = 0;
    api_.check(api_.cuStreamGetId(native(stream), &id), "identify a stream");
    return id;
  }

  Address attach(void* memory, size_t size) override {
    const Scope scope(*this);
    const CUresult result = api_.cuMemHostRegister(
        memory, size, CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP);
    // Another device may have been first.
    if (result != CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED) api_.check(result, "pin host memory");
    CUdeviceptr address = 0;
    api_.check(api_.cuMemHostGetDevicePointer(&address, memory, 0), "map pinned memory");
    return address;
  }

  void detach(void* memory) noexcept override {
    const Scope scope(*this, std::nothrow);
    api_.cuMemHostUnregister(memory);
  }

  void write_word(StreamHandle stream, Address word, uint64_t value) override {
    const Scope scope(*this);
    api_.check(api_.cuStreamWriteValue64(native(stream), word, value, 0), "fence a stream");
  }

  void wait_word(StreamHandle stream, Address word, uint64_t value) override {
    const Scope scope(*this);
    api_.check(api_.cuStreamWaitValue64(native(stream), word, value, CU_STREAM_WAIT_VALUE_GEQ),
               "queue a wait");
  }

  void copy(StreamHandle stream, Address to, Range from) override {
    const Scope scope(*this);
    api_.check(api_.cuMemcpyAsync(to, from.start, from.size, native(stream)), "queue a copy");
  }

  template <class Record>
  Event new_event(Record record) {
    const Scope scope(*this);
    CUevent event = nullptr;
    api_.check(api_.cuEventCreate(&event, CU_EVENT_DISABLE_TIMING), "create an event");
    const CUresult result = record(event);
    if (result != CUDA_SUCCESS) api_.cuEventDestroy(event);
    api_.check(result, "record an event");
    return event;
  }

  Event record_event(StreamHandle stream) override {
    return new_event([&](CUevent event) { return api_.cuEventRecord(event, native(stream)); });
  }

  Event record_event_on_all() override {
    if (api_.cuCtxRecordEvent == nullptr) return nullptr;
    return new_event([&](CUevent event) { return api_.cuCtxRecordEvent(context_, event); });
  }

  bool finish_event(Event event) override {
    const Scope scope(*this);
    const CUresult result = api_.cuEventQuery(static_cast<CUevent>(event));
    if (result == CUDA_ERROR_NOT_READY) return false;
    api_.check(result, "query an event");
    api_.cuEventDestroy(static_cast<CUevent>(event));
    return true;
  }

  void await_event(Event event) override {
    const Scope scope(*this);
    api_.check(api_.cuEventSynchronize(static_cast<CUevent>(event)), "wait for an event");
  }

  void wait_event(StreamHandle stream, Event event) override {
    const Scope scope(*this);
    api_.check(api_.cuStreamWaitEvent(native(stream), static_cast<CUevent>(event), 0),
               "queue a wait");
  }

  void discard_event(Event event) noexcept override {
    const Scope scope(*this, std::nothrow);
    api_.cuEventDestroy(static_cast<CUevent>(event));
  }

  void synchronize() override {
    const Scope scope(*this);
    api_.check(api_.cuCtxSynchronize(), "wait for the GPU");
  }

  void prepare_to_synchronize() override {
    const Scope scope(*this);
    std::lock_guard lock(block_to_free_mutex_);
    if (block_to_free_ == 0 && api_.cuMemAlloc(&block_to_free_, 1) != CUDA_SUCCESS) {
      block_to_free_ = 0;
    }
  }

  void synchronize_beside_captures() override {
    const Scope scope(*this);
    std::lock_guard lock(block_to_free_mutex_);
    prepare_to_synchronize();
    if (block_to_free_ == 0) return synchronize();
    // CUDA promises only that cuMemFree may wait for the device. It does on every driver that we
    // know, and this event would reveal one on which it doesn't.
    const StreamHandle own = current().handle;
    const Event witness = state(own) == State::kBusy ? record_event(own) : nullptr;
    api_.check(api_.cuMemFree(std::exchange(block_to_free_, 0)), "wait for the GPU");
    prepare_to_synchronize();
    if (witness == nullptr || finish_event(witness)) return;
    discard_event(witness);
    synchronize();
  }

  const CudaApi& api_;
  const CUdevice device_;
  const std::unique_ptr<ClassicCalls> classic_ = make_cuda_classic_calls(index(), &in_cuda_context);
  // NCCL needs a fabric handle for memory that other nodes reach over NVLink. A GPU may have them
  // and still refuse one, as it does without an IMEX channel. Relaxed: it orders nothing.
  std::atomic<bool> with_fabric_;
  RecursiveMutex<LockRank::kLeaf> block_to_free_mutex_;
  CUdeviceptr block_to_free_ = 0;
  std::once_flag context_once_;
  std::atomic<CUcontext> context_ = nullptr;
};

std::vector<Driver*> list_cuda_drivers() {
  const CudaApi* api = CudaApi::get();
  if (api == nullptr) return {};
  int count = 0;
  api->check(api->cuDeviceGetCount(&count), "count the GPUs");
  std::vector<Driver*> drivers;
  for (int index = 0; index < count; ++index) {
    CUdevice device = 0;
    CUuuid name;
    api->check(api->cuDeviceGet(&device, index), "find a GPU");
    api->check(api->cuDeviceGetUuid_v2(&name, device), "identify a GPU");
    Uuid uuid;
    std::memcpy(uuid.data(), name.bytes, uuid.size());
    drivers.push_back(new CudaDriver(*api, index, device, uuid));
  }
  return drivers;
}

const std::vector<Driver*>& cuda_drivers() {
  static const auto* const drivers = new std::vector<Driver*>(list_cuda_drivers());
  return *drivers;
}

}  // namespace

Driver& cuda_driver(int index) {
  const auto& drivers = cuda_drivers();
  if (index < 0 || static_cast<size_t>(index) >= drivers.size()) {
    throw std::invalid_argument("there is no cuda:" + std::to_string(index) +
                                ": this process sees " + std::to_string(drivers.size()) +
                                " GPU(s). Check the index and CUDA_VISIBLE_DEVICES.");
  }
  return *drivers[index];
}

void set_current_stream_source(Streams::Current (*of_device)(int index)) {
  current_stream_of.store(of_device, std::memory_order_relaxed);
}

void in_cuda_context(int index, const std::function<void()>& action) {
  static_cast<CudaDriver&>(cuda_driver(index)).in_context(action);
}

bool has_cuda_context() {
  const auto state_of = reinterpret_cast<decltype(&cuDevicePrimaryCtxGetState)>(
      loaded_cuda_symbol("cuDevicePrimaryCtxGetState"));
  unsigned flags = 0;
  int active = 0;
  // It fails before cuInit, and after the last GPU.
  for (int index = 0; state_of && state_of(index, &flags, &active) == CUDA_SUCCESS; ++index) {
    if (active) return true;
  }
  return false;
}

bool thread_has_cuda_context() {
  CUcontext context = nullptr;
  if (const CudaApi* api = CudaApi::get()) api->cuCtxGetCurrent(&context);
  return context != nullptr;
}

bool thread_has_primary_context(int index) {
  return static_cast<CudaDriver&>(cuda_driver(index)).is_current();
}

Driver* find_cuda_driver(const Uuid& uuid) {
  for (Driver* driver : cuda_drivers()) {
    if (driver->uuid() == uuid) return driver;
  }
  return nullptr;
}

}  // namespace ipcrc
