// Captured graphs, their executables, and the user objects that live as long as either.
#include "captures.h"

struct CUgraphExec_st {
  CUgraph_st graph;
  // Launches of one executable never overlap.
  standin::Command last_launch = [] { return true; };
};

struct CUuserObject_st {
  // One for each reference that the program has. The last copy anywhere frees this struct.
  std::vector<std::shared_ptr<void>> references;
  std::weak_ptr<void> life;
};

namespace standin {
namespace {

void drop_references(CUuserObject object, unsigned count) {
  require(count <= object->references.size());
  const auto outlives_the_resize = object->life.lock();
  object->references.resize(object->references.size() - count);
}

}  // namespace

extern "C" {

CUresult cuGraphGetNodes(CUgraph graph, CUgraphNode* nodes, size_t* count) {
  return call([&] {
    require(graph);
    *count = nodes ? std::min(*count, graph->nodes.size()) : graph->nodes.size();
    auto node = graph->nodes.begin();
    for (size_t i = 0; nodes && i < *count; ++i) nodes[i] = reinterpret_cast<CUgraphNode>(&*node++);
  });
}

CUresult cuGraphDestroy(CUgraph graph) {
  return call([&] { require(graph), delete graph; });
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec* executable, CUgraph graph, unsigned long long) {
  return context_call([&] { require(graph), *executable = new CUgraphExec_st{*graph}; });
}

CUresult cuGraphExecDestroy(CUgraphExec executable) {
  return call([&] { require(executable), delete executable; });
}

CUresult cuGraphLaunch(CUgraphExec executable, CUstream handle) {
  return context_call([&] {
    require(executable);
    const auto stream = stream_of(handle);
    if (stream->capture) invalidate(*stream->capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    // The launch has a copy of the graph, and so keeps its user objects until it has finished.
    launch(*stream, [left = executable->graph, earlier = executable->last_launch]() mutable {
      while (earlier() && !left.nodes.empty() && left.nodes.front()()) left.nodes.pop_front();
      return left.nodes.empty();
    });
    executable->last_launch = end_of(*stream);
  });
}

CUresult cuUserObjectCreate(CUuserObject* object, void* data, CUhostFn destroy, unsigned references,
                            unsigned flags) {
  return call([&] {
    require(references > 0 && flags == CU_USER_OBJECT_NO_DESTRUCTOR_SYNC);
    const std::shared_ptr<CUuserObject_st> life(new CUuserObject_st, [=](CUuserObject ended) {
      delete ended;
      start_thread([=] { destroy(data); });
    });
    life->life = life;
    life->references.assign(references, life);
    *object = life.get();
  });
}

CUresult cuUserObjectRelease(CUuserObject object, unsigned count) {
  return call([&] { drop_references(object, count); });
}

CUresult cuGraphRetainUserObject(CUgraph graph, CUuserObject object, unsigned count,
                                 unsigned flags) {
  return call([&] {
    require(graph && count > 0);
    graph->user_objects.push_back(object->life.lock());
    if (flags & CU_GRAPH_USER_OBJECT_MOVE) drop_references(object, count);
  });
}

}  // extern "C"
}  // namespace standin
