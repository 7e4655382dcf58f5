// Replays one allocation trace from stdin on host memory. tools/record_traces.py has the format.
// Arguments NAME=NUMBER change the ExtentPolicy, for tuning it.
#include <sys/resource.h>

#include <cstdio>
#include <iostream>
#include <map>

#include "runtime/allocate.h"
#include "test_driver.h"

namespace {

using namespace ipcrc;

struct Step {
  char kind;
  size_t number;
  uintptr_t stream;
};

class Replay final : Platform {
 public:
  explicit Replay(ExtentPolicy policy) : runtime_(*this, {.policy = policy}) {}

  // A trace does not say how far the GPU had got. So each stream runs only every `lag` allocations.
  void run(const std::vector<Step>& steps, size_t lag, const Region& region) {
    std::vector<Address> blocks;
    std::set<StreamHandle> followed, busy;
    for (const Step& step : steps) {
      if (step.kind == '-') {
        Heap::free(blocks.at(blocks.size() - 1 - step.number));
        continue;
      }
      const StreamHandle stream = stream_number(step.stream);
      if (followed.insert(stream).second) runtime_.progress().follow({&driver_, stream});
      blocks.push_back(
          allocate(runtime_, heap_, step.number, stream, Placement::kAnywhere, region));
      if (busy.insert(stream).second) driver_.launch(stream);
      if (blocks.size() % lag != 0) continue;
      for (StreamHandle one : std::exchange(busy, {})) driver_.run(one);
    }
  }

  size_t maps() const { return driver_.maps; }
  Readings readings() { return heap_.statistics().read(); }

 private:
  Driver* find_driver(const Uuid&) override { return &driver_; }
  Driver& driver_at(int) override { return driver_; }

  TestDriver driver_{1024 * kGiB};
  Runtime runtime_;
  Heap& heap_ = runtime_.heap(driver_);
};

ExtentPolicy policy_from(int count, char** arguments) {
  // A replay takes far less time than the program did.
  ExtentPolicy policy{.time_per_transfer = 0, .between_early_polls = {}};
  const std::map<std::string, size_t*> fields = {
      {"pool_divisor", &policy.pool_divisor},
      {"largest", &policy.largest},
      {"most_for_a_block", &policy.most_for_a_block},
      {"largest_medium", &policy.largest_medium},
      {"medium_pool", &policy.medium_pool},
      {"medium_divisor", &policy.medium_divisor},
      {"least_load", &policy.least_load},
      {"load_divisor", &policy.load_divisor},
      {"most_ahead", &policy.most_ahead},
      {"most_vacated", &policy.most_vacated},
      {"most_moves", &policy.most_moves},
      {"allocations_per_move", &policy.allocations_per_move}};
  for (const std::string argument : std::span(arguments + 1, count - 1)) {
    const auto field = fields.find(argument.substr(0, argument.find('=')));
    if (field == fields.end()) {
      throw std::invalid_argument(argument + " sets no field of ExtentPolicy");
    }
    *field->second = std::stoull(argument.substr(argument.find('=') + 1));
  }
  return policy;
}

}  // namespace

int main(int count, char** arguments) try {
  // Each host extent is a descriptor.
  rlimit files{};
  ::getrlimit(RLIMIT_NOFILE, &files);
  files.rlim_cur = files.rlim_max;
  ::setrlimit(RLIMIT_NOFILE, &files);

  const ExtentPolicy policy = policy_from(count, arguments);
  double allocated = 0, native = 0, expandable = 0;
  if (!(std::cin >> allocated >> native >> expandable)) {
    throw std::invalid_argument("no trace on stdin");
  }
  std::vector<Step> steps;
  for (Step step{}; std::cin >> step.kind >> step.number; steps.push_back(step)) {
    if (step.kind == '+') std::cin >> step.stream;
  }
  std::printf("%8.4f%11.4f", native / allocated, expandable / allocated);
  for (const size_t lag : {1, 1000}) {
    Replay replay(policy);
    replay.run(steps, lag, kDefaultRegion);
    const Readings readings = replay.readings();
    const Reading extents = readings(Gauge::kExtents);
    std::printf("%11.4f%9ld%7zu",
                static_cast<double>(readings(Gauge::kReservedBytes).peak) /
                    static_cast<double>(readings(Gauge::kAllocatedBytes).peak),
                extents.peak, replay.maps());
  }
  Replay classic(policy);
  classic.run(steps, 1, kClassicDefaultRegion);
  std::printf("%11.4f\n",
              static_cast<double>(classic.readings()(Gauge::kReservedBytes).peak) / allocated);
} catch (const std::exception& error) {
  std::fprintf(stderr, "replay: %s\n", error.what());
  return 1;
}
