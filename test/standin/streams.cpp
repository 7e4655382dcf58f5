#include "streams.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <list>
#include <utility>
#include <vector>

#include "captures.h"
#include "devices.h"

namespace standin {
namespace {

constexpr size_t kQueueRoom = 1024;
constexpr auto kPollPeriod = std::chrono::microseconds(500);

struct Streams {
  std::map<CUstream, std::shared_ptr<Stream>> created;
  std::shared_ptr<Stream> legacy[kGpus];
  // Those that have commands. One that the program has destroyed lives on here.
  std::list<std::shared_ptr<Stream>> busy;
  uint64_t last_id = 0;
  int launch_stoppers = 0;
  bool has_poller = false;
};

Streams& streams() {
  return forever<Streams>();
}

std::shared_ptr<Stream> new_stream(bool blocking) {
  auto stream = std::make_shared<Stream>();
  stream->device = current_device();
  stream->id = ++streams().last_id;
  stream->blocking = blocking;
  return stream;
}

bool run_front(Stream& stream) {
  if (stream.queue.empty() || !stream.queue.front().command()) return false;
  stream.room_taken -= stream.queue.front().takes_room;
  stream.queue.pop_front();
  ++stream.finished;
  return true;
}

// Runs all that can run. The command that faults is the last.
void advance() {
  try {
    for (bool moved = !has_faulted(); std::exchange(moved, false);) {
      for (const auto& stream : streams().busy) {
        while (run_front(*stream)) moved = true;
      }
      streams().busy.remove_if([](const auto& stream) { return stream->queue.empty(); });
      if (moved) wake_all();
    }
  } catch (CUresult) {
    // The program learns of it from a later call.
  }
}

// A stream may wait for the clock, or for a word that another process writes.
void poll_streams() {
  call([] {
    for (;; advance()) {
      wait_until([] { return !streams().busy.empty(); });
      pause_for(kPollPeriod);
    }
  });
}

// The streams whose work comes before whatever is put into this one, for no reason but their kind.
Command implicit_dependencies(const Stream& stream) {
  std::vector<Command> ends;
  for (const auto& other : streams().busy) {
    const bool tied = (stream.legacy && other->blocking) || (stream.blocking && other->legacy);
    if (tied && other->device == stream.device) ends.push_back(end_of(*other));
  }
  if (ends.empty()) return nullptr;
  return [ends] { return std::ranges::all_of(ends, [](const Command& end) { return end(); }); };
}

void push(Stream& stream, Command command, bool takes_room) {
  forbid_legacy_stream_during_capture(stream);
  if (stream.queue.empty()) streams().busy.push_back(stream.shared_from_this());
  if (Command wait = implicit_dependencies(stream)) stream.queue.push_back({wait, false});
  stream.queue.push_back({std::move(command), takes_room});
  stream.room_taken += takes_room;
  advance();
  if (stream.queue.empty()) return;
  if (!std::exchange(streams().has_poller, true)) start_thread(poll_streams);
  wake_all();
}

// What a query of the stream, or a wait for it, is about.
Command work_of(CUstream handle) {
  const auto stream = stream_of(handle);
  if (stream->capture) invalidate(*stream->capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
  forbid_legacy_stream_during_capture(*stream);
  forbid_during_capture();
  advance();
  require(!has_faulted(), CUDA_ERROR_ILLEGAL_ADDRESS);
  const Command others = stream->legacy ? implicit_dependencies(*stream) : nullptr;
  return [others, own = end_of(*stream)] { return own() && (!others || others()); };
}

}  // namespace

std::shared_ptr<Stream> stream_of(CUstream handle) {
  if (handle == nullptr || handle == CU_STREAM_LEGACY) {
    auto& stream = streams().legacy[current_device()];
    if (!stream) (stream = new_stream(false))->legacy = true;
    return stream;
  }
  if (handle == CU_STREAM_PER_THREAD) {
    thread_local std::shared_ptr<Stream> own[kGpus];
    auto& stream = own[current_device()];
    return stream ? stream : stream = new_stream(true);
  }
  if (!streams().created.contains(handle)) {
    // The real driver follows the pointer, and a mere error could be ignored.
    std::fputs("stand-in CUDA: a stream was used after it was destroyed\n", stderr);
    std::abort();
  }
  return streams().created[handle];
}

void launch(Stream& stream, Command command) {
  current_device();
  if (stream.capture) return add_node(stream, std::move(command));
  wait_until([&] { return stream.room_taken < kQueueRoom && streams().launch_stoppers == 0; });
  push(stream, std::move(command), true);
}

void enqueue(Stream& stream, Command command) {
  push(stream, std::move(command), false);
}

Command end_of(Stream& stream) {
  return [stream = stream.shared_from_this(), end = stream.finished + stream.queue.size()] {
    return stream->finished >= end;
  };
}

void wait_for(const Command& command) {
  advance();
  wait_until(command);
}

Command end_of_device(int device) {
  std::vector<Command> ends;
  for (const auto& stream : streams().busy) {
    if (stream->device == device) ends.push_back(end_of(*stream));
  }
  return [ends] { return std::ranges::all_of(ends, [](const Command& end) { return end(); }); };
}

void wait_for_device(int device) {
  wait_for(end_of_device(device));
}

void stop_launches_until_idle() {
  ++streams().launch_stoppers;
  wait_for([] { return streams().busy.empty(); });
  --streams().launch_stoppers;
  wake_all();
}

extern "C" {

CUresult cuStreamCreateWithPriority(CUstream* handle, unsigned flags, int priority) {
  return context_call([&] {
    const auto stream = new_stream(!(flags & CU_STREAM_NON_BLOCKING));
    stream->priority = priority;
    streams().created[*handle = reinterpret_cast<CUstream>(stream.get())] = stream;
  });
}

CUresult cuStreamCreate(CUstream* handle, unsigned flags) {
  return cuStreamCreateWithPriority(handle, flags, 0);
}

CUresult cuStreamDestroy(CUstream handle) {
  return context_call([&] { require(streams().created.erase(handle), CUDA_ERROR_INVALID_HANDLE); });
}

CUresult cuStreamGetId(CUstream handle, unsigned long long* id) {
  return context_call([&] { *id = stream_of(handle)->id; });
}

CUresult cuStreamGetPriority(CUstream handle, int* priority) {
  return context_call([&] { *priority = stream_of(handle)->priority; });
}

CUresult cuStreamGetCtx(CUstream handle, CUcontext* context) {
  return context_call([&] { *context = &context_of(stream_of(handle)->device); });
}

CUresult cuStreamQuery(CUstream handle) {
  return context_call([&] { require(work_of(handle)(), CUDA_ERROR_NOT_READY); });
}

CUresult cuStreamSynchronize(CUstream handle) {
  return context_call([&] { wait_for(work_of(handle)); });
}

CUresult cuCtxSynchronize() {
  return context_call([&] {
    forbid_any_capture_on(current_device());
    wait_for_device(current_device());
  });
}

}  // extern "C"
}  // namespace standin
