// Carries the order of one thread's streams to the thread that pickles for it, as a queue's does.
#include <c10/cuda/CUDAStream.h>

#include "os/mutex.h"
#include "torch/compat/python_objects.h"
#include "torch/devices.h"
#include "torch/python/bindings.h"

namespace ipcrc {
namespace {

// Looks at no more than `budget` objects, and says yes when in doubt.
bool may_hold_cuda_tensor(PyObject* object, int& budget) {
  if (--budget < 0) return true;
  if (object == Py_None || PyBool_Check(object) || PyLong_CheckExact(object) ||
      PyFloat_CheckExact(object) || PyUnicode_CheckExact(object) || PyBytes_CheckExact(object) ||
      PyFunction_Check(object) || Py_IS_TYPE(object, &PyBaseObject_Type)) {
    return false;
  }
  const auto may_hold = [&budget](PyObject* item) { return may_hold_cuda_tensor(item, budget); };
  if (PyTuple_CheckExact(object) || PyList_CheckExact(object)) {
    return std::ranges::any_of(
        std::span(PySequence_Fast_ITEMS(object), PySequence_Fast_GET_SIZE(object)), may_hold);
  }
  if (PyDict_CheckExact(object)) {
    PyObject *key = nullptr, *value = nullptr;
    for (Py_ssize_t position = 0; PyDict_Next(object, &position, &key, &value);) {
      if (may_hold(key) || may_hold(value)) return true;
    }
    return false;
  }
  const at::Tensor* tensor = exact_tensor_in(object);
  return tensor == nullptr || !tensor->is_cpu();
}

// The calling thread's current streams, but for the default ones. Needs the GIL.
std::vector<c10::cuda::CUDAStream> current_side_streams() {
  // PyTorch's first look at a stream makes a context, which this process may never have wanted.
  static bool has_context = false;
  const c10::DeviceIndex devices = c10::cuda::device_count();
  for (c10::DeviceIndex device = 0; !has_context && device < devices; ++device) {
    has_context = c10::cuda::hasPrimaryContext(device);
  }
  std::vector<c10::cuda::CUDAStream> streams;
  for (c10::DeviceIndex device = 0; has_context && device < devices; ++device) {
    const c10::cuda::CUDAStream stream = c10::cuda::getCurrentCUDAStream(device);
    if (stream != c10::cuda::getDefaultCUDAStream(device)) streams.push_back(stream);
  }
  return streams;
}

// A stream of ours that waits in place of `source`, which may be capturing or gone by then. One of
// PyTorch's could be the program's too. It is never destroyed, since blocks are recorded on it.
c10::cuda::CUDAStream proxy_for(Stream source) {
  static LeafMutex mutex;
  static auto& proxies = *new std::map<std::pair<Driver*, StreamHandle>, cudaStream_t>;
  const c10::DeviceIndex device = device_of(*source.driver).index();
  std::lock_guard lock(mutex);
  cudaStream_t& proxy = proxies[{source.driver, source.handle}];
  if (proxy == nullptr)
    proxy = static_cast<cudaStream_t>(source.driver->streams()->create_stream());
  return c10::cuda::getStreamFromExternal(proxy, device);
}

// Where a stream was when this was made.
class StreamPoint {
 public:
  explicit StreamPoint(Stream stream)
      : stream_(stream), event_(stream.driver->streams()->record_event(stream.handle)) {}
  StreamPoint(const StreamPoint&) = delete;
  StreamPoint& operator=(const StreamPoint&) = delete;
  // One that was inherited through a fork is the parent's to destroy.
  ~StreamPoint() {
    if (runtime_ == find_runtime()) stream_.driver->streams()->discard_event(event_);
  }

  Stream stream() const { return stream_; }
  void hold_back(cudaStream_t other) const { stream_.driver->streams()->wait_event(other, event_); }

 private:
  const Runtime* const runtime_ = find_runtime();
  const Stream stream_;
  const Streams::Event event_;
};

// An idle stream has nothing to wait for. Nor has a capturing one, whose work has not run.
void add_point_if_busy(std::deque<StreamPoint>& points, c10::cuda::CUDAStream stream) {
  Driver& driver = driver_at(stream.device_index());
  if (driver.streams()->state(stream.stream()) != Streams::State::kBusy) return;
  points.emplace_back(Stream{&driver, stream.stream()});
}

// The calls here fail only on a broken device. Sending a tensor reports that, and whatever else is
// on the queue, such as the report of that fault, must still arrive.
class StreamOrder {
 public:
  // Null if pickling `object` on another thread needs no more than that thread's own order.
  static std::unique_ptr<StreamOrder> for_pickling(py::handle object) try {
    const std::vector<c10::cuda::CUDAStream> streams = current_side_streams();
    int budget = 64;
    if (streams.empty() || !may_hold_cuda_tensor(object.ptr(), budget)) return nullptr;
    const GilRelease release;
    auto order = std::make_unique<StreamOrder>();
    for (const c10::cuda::CUDAStream stream : streams) add_point_if_busy(order->points_, stream);
    return order->points_.empty() ? nullptr : std::move(order);
  } catch (const std::exception&) {
    return nullptr;
  }

  // Until leave(), this thread's current streams come after both its own and the recorded ones.
  void enter() try {
    for (const StreamPoint& point : points_) {
      const c10::cuda::CUDAStream proxy = proxy_for(point.stream());
      const c10::cuda::CUDAStream own = c10::cuda::getCurrentCUDAStream(proxy.device_index());
      std::deque<StreamPoint> own_point;
      add_point_if_busy(own_point, own);
      if (!own_point.empty()) own_point.front().hold_back(proxy);
      point.hold_back(proxy);
      replaced_.push_back(own);
      c10::cuda::setCurrentCUDAStream(proxy);
    }
  } catch (const std::exception&) {
  }

  void leave() {
    for (const c10::cuda::CUDAStream own : replaced_) c10::cuda::setCurrentCUDAStream(own);
    replaced_.clear();
  }

 private:
  std::deque<StreamPoint> points_;
  std::vector<c10::cuda::CUDAStream> replaced_;
};

}  // namespace

void bind_stream_order(py::module_& module) {
  py::class_<StreamOrder>(module, "StreamOrder", py::module_local())
      .def("enter", &StreamOrder::enter, WithoutGil())
      .def("leave", &StreamOrder::leave);
  module.def("stream_order_for", &StreamOrder::for_pickling);
}

}  // namespace ipcrc
