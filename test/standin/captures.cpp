#include "captures.h"

#include <algorithm>
#include <utility>

#include "devices.h"

namespace standin {
namespace {

struct Captures {
  std::vector<std::shared_ptr<Capture>> open;
  uint64_t last_id = 0;
  uint64_t last_thread = 0;
};

thread_local CUstreamCaptureMode thread_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

// Unlike the system's, these ids are never reused.
uint64_t this_thread() {
  thread_local const uint64_t id = ++forever<Captures>().last_thread;
  return id;
}

void forbid_if(CUresult error, const std::function<bool(const Capture&)>& forbids) {
  bool forbidden = false;
  for (const auto& capture : forever<Captures>().open) {
    if (forbids(*capture)) forbidden = capture->invalidated = true;
  }
  require(!forbidden, error);
}

// The legacy stream would have to wait for a blocking one, and that has nothing to wait for.
bool excludes(const Capture& capture, const Stream& stream) {
  return stream.legacy && std::ranges::any_of(capture.streams, [&](const auto& member) {
           return member->blocking && member->device == stream.device;
         });
}

// Unlike CUDA's, these may include a node that comes before another of them.
std::vector<CUgraphNode> tails_of(const Stream& stream) {
  std::vector<CUgraphNode> tails;
  for (const auto& [id, nodes] : stream.ancestors) {
    tails.push_back(stream.capture->nodes_of[id][nodes - 1]);
  }
  return tails;
}

}  // namespace

void add_node(Stream& stream, Command command) {
  require(!stream.capture->invalidated, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
  Capture& capture = *stream.capture;
  const auto node =
      reinterpret_cast<CUgraphNode>(&capture.graph->nodes.emplace_back(std::move(command)));
  capture.dependencies[node] = tails_of(stream);
  capture.nodes_of[stream.id].push_back(node);
  ++stream.ancestors[stream.id];
}

void join(Stream& stream, const std::shared_ptr<Capture>& capture, const Ancestors& point) {
  require(!capture->invalidated, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
  if (stream.legacy) invalidate(*capture, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
  if (stream.capture && stream.capture != capture) {
    capture->invalidated = true;
    invalidate(*stream.capture, CUDA_ERROR_STREAM_CAPTURE_MERGE);
  }
  if (!std::exchange(stream.capture, capture))
    capture->streams.push_back(stream.shared_from_this());
  for (const auto& [id, nodes] : point)
    stream.ancestors[id] = std::max(stream.ancestors[id], nodes);
}

void invalidate(Capture& capture, CUresult error) {
  capture.invalidated = true;
  throw error;
}

void forbid_during_capture() {
  if (thread_mode == CU_STREAM_CAPTURE_MODE_RELAXED) return;
  forbid_if(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, [](const Capture& capture) {
    if (capture.thread == this_thread()) return capture.mode != CU_STREAM_CAPTURE_MODE_RELAXED;
    return capture.mode == CU_STREAM_CAPTURE_MODE_GLOBAL && thread_mode == capture.mode;
  });
}

void forbid_any_capture_on(int device) {
  forbid_if(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
            [&](const Capture& capture) { return capture.streams[0]->device == device; });
}

void forbid_legacy_stream_during_capture(const Stream& stream) {
  forbid_if(CUDA_ERROR_STREAM_CAPTURE_IMPLICIT,
            [&](const Capture& capture) { return excludes(capture, stream); });
}

extern "C" {

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  return call([&] { std::swap(*mode, thread_mode); });
}

CUresult cuStreamBeginCapture(CUstream handle, CUstreamCaptureMode mode) {
  return context_call([&] {
    const auto stream = stream_of(handle);
    require(!stream->legacy, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    require(!stream->capture, CUDA_ERROR_ILLEGAL_STATE);
    Captures& all = forever<Captures>();
    all.open.emplace_back(new Capture{++all.last_id, mode, this_thread(), {}});
    join(*stream, all.open.back(), {});
  });
}

CUresult cuStreamEndCapture(CUstream handle, CUgraph* graph) {
  return context_call([&] {
    *graph = nullptr;
    const auto origin = stream_of(handle);
    const auto capture = origin->capture;
    require(capture != nullptr, CUDA_ERROR_ILLEGAL_STATE);
    if (capture->streams[0] != origin) invalidate(*capture, CUDA_ERROR_STREAM_CAPTURE_UNMATCHED);
    const bool right_thread =
        capture->mode == CU_STREAM_CAPTURE_MODE_RELAXED || capture->thread == this_thread();
    size_t joined_nodes = 0;
    for (const auto& [id, nodes] : origin->ancestors) joined_nodes += nodes;
    for (const auto& stream : std::exchange(capture->streams, {})) {
      stream->capture = nullptr;
      stream->ancestors.clear();
    }
    std::erase(forever<Captures>().open, capture);
    auto captured = std::move(capture->graph);
    require(right_thread, CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD);
    require(!capture->invalidated, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
    require(joined_nodes == captured->nodes.size(), CUDA_ERROR_STREAM_CAPTURE_UNJOINED);
    *graph = captured.release();
  });
}

// Only a capture that is still valid has an id and a graph.
CUresult cuStreamGetCaptureInfo_v2(CUstream handle, CUstreamCaptureStatus* status, cuuint64_t* id,
                                   CUgraph* graph, const CUgraphNode** tails, size_t* tail_count) {
  return context_call([&] {
    const auto stream = stream_of(handle);
    for (const auto& capture : forever<Captures>().open) {
      require(!excludes(*capture, *stream), CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
    }
    *status = !stream->capture               ? CU_STREAM_CAPTURE_STATUS_NONE
              : stream->capture->invalidated ? CU_STREAM_CAPTURE_STATUS_INVALIDATED
                                             : CU_STREAM_CAPTURE_STATUS_ACTIVE;
    if (*status != CU_STREAM_CAPTURE_STATUS_ACTIVE) return;
    if (id) *id = stream->capture->id;
    if (graph) *graph = stream->capture->graph.get();
    if (!tail_count) return;
    const auto& last = stream->capture->tails_of[stream->id] = tails_of(*stream);
    if (tails) *tails = last.data();
    *tail_count = last.size();
  });
}

// Edges are kept only during their capture. Not every cuda.h declares this form.
CUresult node_dependencies(CUgraphNode node, CUgraphNode* nodes, void*,
                           size_t* count) asm("cuGraphNodeGetDependencies_v2");
CUresult node_dependencies(CUgraphNode node, CUgraphNode* nodes, void*, size_t* count) {
  return call([&] {
    const auto& open = forever<Captures>().open;
    const auto capture = std::ranges::find_if(
        open, [&](const auto& one) { return one->dependencies.contains(node); });
    require(capture != open.end());
    const auto& all = (*capture)->dependencies[node];
    *count = nodes ? std::min(*count, all.size()) : all.size();
    if (nodes) std::copy_n(all.begin(), *count, nodes);
  });
}

CUresult cuStreamIsCapturing(CUstream handle, CUstreamCaptureStatus* status) {
  return cuStreamGetCaptureInfo_v2(handle, status, nullptr, nullptr, nullptr, nullptr);
}

}  // extern "C"
}  // namespace standin
