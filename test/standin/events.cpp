// Events: in streams, in captures, and between processes.
#include <sys/mman.h>

#include <atomic>
#include <optional>

#include "captures.h"
#include "devices.h"
#include "exported_file.h"

namespace standin {
namespace {

// How often an event has been recorded, and the latest record that its stream has passed.
struct Counts {
  std::atomic<uint64_t> recorded, passed;
};

std::shared_ptr<Counts> map_counts(int file) {
  void* page = ::mmap(nullptr, sizeof(Counts), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  require(page != MAP_FAILED, CUDA_ERROR_OUT_OF_MEMORY);
  return {static_cast<Counts*>(page), [](Counts* counts) { ::munmap(counts, sizeof(Counts)); }};
}

struct Event {
  ~Event() {
    if (file >= 0) ::close(file);
  }

  // A command that finishes when the latest record so far has been passed.
  Command passed() const {
    if (whole_device) return whole_device;
    if (counts)
      return [at = counts, record = counts->recorded.load()] { return at->passed >= record; };
    return [at = time] { return !at || at->has_value(); };
  }

  int device = current_device();
  unsigned flags = 0;
  // Null until a stream records it, and empty until that stream gets there.
  std::shared_ptr<std::optional<Clock::time_point>> time;
  // If it was last recorded on a context.
  Command whole_device;
  // If it was last recorded in a capture.
  std::shared_ptr<Capture> capture;
  Ancestors ancestors;
  // If other processes may have it.
  std::shared_ptr<Counts> counts;
  int file = -1;
};

using Events = std::map<CUevent, std::unique_ptr<Event>>;

Event& new_event(CUevent* handle) {
  auto event = std::make_unique<Event>();
  *handle = reinterpret_cast<CUevent>(event.get());
  return *(forever<Events>()[*handle] = std::move(event));
}

Event& event_of(CUevent handle) {
  require(forever<Events>().contains(handle), CUDA_ERROR_INVALID_HANDLE);
  return *forever<Events>()[handle];
}

// What a query of the event, or a wait for it on the host, is about.
Command work_before(CUevent handle) {
  const Event& event = event_of(handle);
  if (event.capture) invalidate(*event.capture, CUDA_ERROR_CAPTURED_EVENT);
  forbid_during_capture();
  return event.passed();
}

}  // namespace

extern "C" {

CUresult cuEventCreate(CUevent* handle, unsigned flags) {
  return context_call([&] {
    Event& event = new_event(handle);
    event.flags = flags;
    if (!(flags & CU_EVENT_INTERPROCESS)) return;
    event.file = ::memfd_create("event", MFD_CLOEXEC);
    require(::ftruncate(event.file, sizeof(Counts)) == 0, CUDA_ERROR_OUT_OF_MEMORY);
    event.counts = map_counts(event.file);
  });
}

CUresult cuEventDestroy(CUevent handle) {
  return context_call([&] { require(forever<Events>().erase(handle), CUDA_ERROR_INVALID_HANDLE); });
}

CUresult cuEventRecord(CUevent handle, CUstream stream_handle) {
  return context_call([&] {
    const auto stream = stream_of(stream_handle);
    Event& event = event_of(handle);
    require(event.device == stream->device, CUDA_ERROR_INVALID_HANDLE);
    event.whole_device = nullptr;
    event.ancestors = stream->ancestors;
    if ((event.capture = stream->capture)) {
      return require(!event.capture->invalidated, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
    }
    const auto time = std::make_shared<std::optional<Clock::time_point>>();
    enqueue(*stream,
            [time, counts = event.counts, record = event.counts ? ++event.counts->recorded : 0] {
              *time = Clock::now();
              if (counts) counts->passed = std::max(counts->passed.load(), record);
              return true;
            });
    event.time = time;
  });
}

CUresult cuCtxRecordEvent(CUcontext, CUevent handle) {
  return context_call([&] {
    Event& event = event_of(handle);
    forbid_any_capture_on(event.device);
    event.capture = nullptr;
    event.whole_device = end_of_device(event.device);
  });
}

CUresult cuStreamWaitEvent(CUstream stream_handle, CUevent handle, unsigned flags) {
  return context_call([&] {
    require(flags == 0, CUDA_ERROR_NOT_SUPPORTED);
    const auto stream = stream_of(stream_handle);
    const Event& event = event_of(handle);
    if (event.capture) {
      require(!event.capture->streams.empty());
      join(*stream, event.capture, event.ancestors);
    } else if (!stream->capture) {
      enqueue(*stream, event.passed());
    } else if (event.time || event.counts) {
      invalidate(*stream->capture, CUDA_ERROR_STREAM_CAPTURE_ISOLATION);
    }
  });
}

CUresult cuEventQuery(CUevent handle) {
  return context_call([&] { require(work_before(handle)(), CUDA_ERROR_NOT_READY); });
}

// It polls, since nothing here is woken when another process passes an event.
CUresult cuEventSynchronize(CUevent handle) {
  return context_call([&] {
    for (const Command passed = work_before(handle); !passed();) {
      pause_for(std::chrono::milliseconds(1));
      require(!has_faulted(), CUDA_ERROR_ILLEGAL_ADDRESS);
    }
  });
}

CUresult cuEventElapsedTime(float* milliseconds, CUevent first, CUevent second) {
  return context_call([&] {
    const Event &from = event_of(first), &to = event_of(second);
    require(from.time && to.time && !((from.flags | to.flags) & CU_EVENT_DISABLE_TIMING),
            CUDA_ERROR_INVALID_HANDLE);
    require(*from.time && *to.time, CUDA_ERROR_NOT_READY);
    *milliseconds = std::chrono::duration<float, std::milli>(**to.time - **from.time).count();
  });
}

CUresult cuIpcGetEventHandle(CUipcEventHandle* exported, CUevent handle) {
  return context_call([&] {
    require(event_of(handle).file >= 0);
    name_file(exported->reserved, event_of(handle).file);
  });
}

CUresult cuIpcOpenEventHandle(CUevent* handle, CUipcEventHandle exported) {
  return context_call([&] {
    const auto counts = map_counts(ExportedFile(exported.reserved).file);
    new_event(handle).counts = counts;
  });
}

}  // extern "C"
}  // namespace standin
