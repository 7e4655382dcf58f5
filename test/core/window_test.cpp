// Windows between two nodes, on streams that lag and are captured.
#include <doctest/doctest.h>

#include "process_fixture.h"
#include "window/windows.h"

using namespace ipcrc;

namespace {

constexpr PoolId kGraph{1, 0};
constexpr size_t kBytes = 2 * kMiB;

// Does what window/channel.h describes. While capturing, it records its work for replay().
struct TestKernels final : Kernels {
  explicit TestKernels(TestDriver& gpu) : gpu(gpu) {}

  void copy(StreamHandle stream, Address to, Range from) override {
    queue(stream, [=] { std::memcpy(pointer_at(to), pointer_at(from.start), from.size); });
  }
  void signal(StreamHandle stream, Address address) override {
    queue(stream, [channel = static_cast<Channel*>(pointer_at(address))] {
      channel->sent.fetch_add(1);
      channel->wakeup.store(1);
    });
  }
  void take(StreamHandle stream, Address address) override {
    queue(stream, [channel = static_cast<Channel*>(pointer_at(address))] {
      if (!channel->has_signal()) channel->abandoned.store(1);
      channel->taken.fetch_add(1);
      channel->waiting.store(0);
      channel->wakeup.store(channel->has_signal() || channel->broken.load());
    });
  }

  void queue(StreamHandle stream, std::function<void()> kernel) {
    is_capturing({&gpu, stream}) ? graph.push_back(kernel) : gpu.launch(stream, kernel);
  }
  void replay() {
    for (const auto& kernel : graph) kernel();
  }

  TestDriver& gpu;
  std::vector<std::function<void()>> graph;
};

struct Rank {
  Heap& heap() { return process.heap(); }
  Window& window() { return *windows.find(number); }

  void begin_capture() {
    const auto captured = [this](StreamHandle) { return is_capturing({&process.gpu, kMain}); };
    heap().private_pools().begin_route(kGraph, captured, kMain);
    process.gpu.set_capturing(kMain, true);
  }
  void end_capture() {
    process.gpu.set_capturing(kMain, false);
    heap().private_pools().end_route(kGraph);
    resume_after_capture(process.runtime);
  }

  Process process;
  TestKernels kernels{process.gpu};
  Windows windows{process.node};
  Address buffer = 0;
  int64_t number = 0;
};

struct TwoRanks {
  ~TwoRanks() {
    for (Rank* rank : {&first, &second}) rank->windows.stop();
  }

  void register_buffers(bool owning) {
    Rank* const ranks[] = {&first, &second};
    std::string offers[2];
    for (const uint32_t i : {0, 1}) {
      Rank& rank = *ranks[i];
      rank.buffer = rank.process.make(0, kBytes);
      rank.number = rank.windows.add(
          {rank.process.gpu, &rank.kernels, {rank.buffer, kBytes}, owning, i, /*size=*/2});
      offers[i] = rank.window().offer();
    }
    for (Rank* rank : ranks) {
      for (const uint32_t i : {0, 1}) rank->window().connect(i, offers[i], Process::kTimeout);
    }
    for (Rank* rank : ranks) rank->windows.activate(rank->number);
  }

  // The first rank's graph puts `source` into the second's buffer, which is then freed.
  void capture(bool owning) {
    first.begin_capture();
    second.begin_capture();
    register_buffers(owning);
    first.window().put(1, 0, {source, 8});
    Heap::free(second.buffer);
    next = second.process.make(0, kBytes);
    first.end_capture();
    second.end_capture();
  }

  Rank first, second;
  const Address source = first.process.make(7);
  Address next = 0;
};

}  // namespace

TEST_CASE_FIXTURE(TwoRanks, "under capture a window lets its graph's pool reuse the buffer") {
  capture(/*owning=*/false);
  CHECK(next == second.buffer);
  first.kernels.replay();
  CHECK(word_at(next) == 7);
}

TEST_CASE_FIXTURE(TwoRanks, "an owning window keeps its buffer under capture too") {
  capture(/*owning=*/true);
  CHECK(next != second.buffer);
  first.kernels.replay();
  CHECK(word_at(second.buffer) == 7);
  CHECK(word_at(next) == 0);
}

TEST_CASE_FIXTURE(TwoRanks, "a replay writes no eager block, even once the other graph has gone") {
  capture(/*owning=*/false);
  Heap::free(next);
  second.heap().private_pools().release(kGraph);
  empty_cache(second.process.runtime);
  const Address eager = second.process.make(1, kBytes);
  first.kernels.replay();
  CHECK(word_at(eager) == 1);
  CHECK(word_at(second.buffer) == 7);
}

TEST_CASE_FIXTURE(TwoRanks, "a closed window stays mapped for as long as a graph has it") {
  capture(/*owning=*/false);
  const size_t mapped = first.process.gpu.mapped_bytes();
  first.windows.close(first.number);
  CHECK(first.windows.in_graphs(first.number));
  first.kernels.replay();
  CHECK(word_at(next) == 7);
  first.process.gpu.destroy_graphs();
  CHECK(eventually([&] { return first.process.gpu.mapped_bytes() < mapped; }));
}

TEST_CASE_FIXTURE(TwoRanks,
                  "a wait holds its stream back until the put before the signal is done") {
  register_buffers(/*owning=*/true);
  second.window().wait_signal(0, {});
  first.window().put(1, 0, {source, 8});
  first.window().signal(1);
  CHECK_FALSE(second.process.gpu.run(kMain));
  first.process.gpu.run(kMain);
  CHECK(second.process.gpu.run(kMain));
  CHECK(word_at(second.buffer) == 7);

  second.window().wait_signal(0, {});
  CHECK_FALSE(second.process.gpu.run(kMain));
  first.window().signal(1);
  first.process.gpu.run(kMain);
  CHECK(second.process.gpu.run(kMain));
}
