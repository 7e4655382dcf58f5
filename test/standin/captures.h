// Stream capture, and the rules that break one.
#pragma once

#include <list>
#include <vector>

#include "streams.h"

struct CUgraph_st {
  // In the order of capture, which is one that their dependencies allow.
  std::list<standin::Command> nodes;
  std::vector<std::shared_ptr<void>> user_objects;
};

namespace standin {

struct Capture {
  uint64_t id;
  CUstreamCaptureMode mode;
  uint64_t thread;
  // The first began it, and the others have waited for its events. Empty once it has ended.
  std::vector<std::shared_ptr<Stream>> streams;
  std::unique_ptr<CUgraph_st> graph = std::make_unique<CUgraph_st>();
  bool invalidated = false;
  // By the id of a stream: its nodes, and what it was last told that its next one comes after.
  std::map<uint64_t, std::vector<CUgraphNode>> nodes_of = {}, tails_of = {};
  std::map<CUgraphNode, std::vector<CUgraphNode>> dependencies = {};
};

void add_node(Stream& stream, Command command);

// Makes the stream depend on a point of a capture, which it thereby joins.
void join(Stream& stream, const std::shared_ptr<Capture>& capture, const Ancestors& point);

// Each of these ends the present call with an error, and invalidates the captures that forbid it.
[[noreturn]] void invalidate(Capture& capture, CUresult error);
// For a call that CUDA deems unsafe. The modes of the thread and of the captures decide.
void forbid_during_capture();
void forbid_any_capture_on(int device);
void forbid_legacy_stream_during_capture(const Stream& stream);

}  // namespace standin

// CUDA 13's header no longer declares this form, though its driver has it.
extern "C" CUresult cuStreamGetCaptureInfo_v2(CUstream, CUstreamCaptureStatus*, cuuint64_t*,
                                              CUgraph*, const CUgraphNode**, size_t*);
