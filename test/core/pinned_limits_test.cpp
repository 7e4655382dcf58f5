// When idle pinned memory goes, and how much more there is to pin.
#include <doctest/doctest.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>

#include "os/memory_left.h"
#include "pinned/idle_watch.h"

using namespace ipcrc;

namespace {

struct Watched {
  void idle(size_t bytes) {
    watch.note(bytes, [this] { return now; });
  }

  IdleWatch watch{100};
  Time now = Clock::now();
};

struct Machine {
  Machine() { write("proc/meminfo", "MemTotal: 64 kB\nMemFree: 1 kB\nMemAvailable: 32 kB\n"); }
  ~Machine() { std::filesystem::remove_all(root); }

  void write(const std::string& path, const std::string& text) {
    std::filesystem::create_directories((root / path).parent_path());
    std::ofstream(root / path) << text;
  }
  std::pair<size_t, size_t> left() {
    const Capacity capacity = memory_left(root);
    return {capacity.free, capacity.total};
  }

  const std::filesystem::path root =
      std::filesystem::temp_directory_path() / ("ipcrc-machine-" + std::to_string(::getpid()));
};

}  // namespace

TEST_CASE_FIXTURE(Watched, "only what was idle throughout a watch is in excess") {
  idle(100);
  CHECK(watch.due() == kNever);
  for (const size_t bytes : {500, 150, 900}) idle(bytes);
  CHECK(watch.take_excess(now) == 0);
  CHECK(watch.take_excess(now + IdleWatch::kLeastPatience) == 50);
  for (const size_t bytes : {900, 100}) idle(bytes);
  CHECK(watch.due() == kNever);
}

TEST_CASE_FIXTURE(Watched, "a program that needs what was trimmed is given longer") {
  const auto patience_after = [&](size_t needed, Duration delay) {
    watch.trimmed(400, now);
    watch.grew_for(needed, now += delay);
    idle(0);
    idle(500);
    return watch.due() - now;
  };
  const Duration soon = std::chrono::seconds(1);
  CHECK(patience_after(401, soon) == IdleWatch::kLeastPatience);
  CHECK(patience_after(400, soon) == 2 * IdleWatch::kLeastPatience);
  for (int i = 0; i < 20; ++i) patience_after(400, soon);
  CHECK(patience_after(400, soon) == IdleWatch::kMostPatience);
  CHECK(patience_after(400, std::chrono::minutes(5)) == IdleWatch::kLeastPatience);
}

TEST_CASE_FIXTURE(Machine, "the memory left is bounded by the machine and by every control group") {
  CHECK(left() == std::pair<size_t, size_t>(32768, 65536));
  SUBCASE("version 2, where an ancestor has the limit") {
    write("proc/self/cgroup", "0::/job/step\n");
    write("sys/fs/cgroup/job/step/memory.max", "max\n");
    write("sys/fs/cgroup/job/memory.max", "9000\n");
    write("sys/fs/cgroup/job/memory.current", "8000\n");
    write("sys/fs/cgroup/job/memory.stat", "anon 5\ninactive_file 300\nactive_file 200\n");
  }
  SUBCASE("version 1, in a container that sees its own group as the topmost") {
    write("proc/self/cgroup", "5:cpu:/docker/1f\n4:memory:/docker/1f\n");
    write("sys/fs/cgroup/memory/memory.limit_in_bytes", "9000\n");
    write("sys/fs/cgroup/memory/memory.usage_in_bytes", "8000\n");
    write("sys/fs/cgroup/memory/memory.stat", "inactive_file 1\ntotal_inactive_file 500\n");
  }
  CHECK(left() == std::pair<size_t, size_t>(1500, 9000));
}
