// What needs a process of its own: the checked build, which aborts, and the fork registry.
#include <doctest/doctest.h>
#include <fcntl.h>
#include <sys/resource.h>
#include <sys/wait.h>

#include <csignal>

#include "os/fork.h"
#include "runtime/allocate.h"
#include "runtime/host_data.h"
#include "runtime/process.h"
#include "test_driver.h"

using namespace ipcrc;

namespace {

// The status of a child that runs `body`, which returns whether all was well.
template <class Body>
int status_of(Body body) {
  std::fflush(nullptr);
  const pid_t child = ::fork();
  if (child == 0) {
    const rlimit no_core{};
    ::setrlimit(RLIMIT_CORE, &no_core);
    ::signal(SIGABRT, SIG_DFL);
    ::dup2(::open("/dev/null", O_WRONLY), STDERR_FILENO);
    ::_exit(body() ? 0 : 1);
  }
  int status = 0;
  ::waitpid(child, &status, 0);
  return status;
}

bool aborted(int status) {
  return WIFSIGNALED(status) && WTERMSIG(status) == SIGABRT;
}

template <class First, class Second>
bool lock_both() {
  First first;
  Second second;
  std::lock_guard outer(first);
  std::lock_guard inner(second);
  return true;
}

struct OnlyTheHost : Platform {
  Driver* find_driver(const Uuid&) override { return &host; }
  Driver& driver_at(int) override { return host; }

  HostDriver host;
};

Heap& host_heap_of_a_new_runtime() {
  configure_runtime({},
                    []() -> std::unique_ptr<Platform> { return std::make_unique<OnlyTheHost>(); });
  return runtime().heap(runtime().platform().driver_at(Driver::kHostIndex));
}

std::string fork_steps;

template <char kStep>
void note_fork_step() noexcept {
  fork_steps += kStep;
}

}  // namespace

TEST_CASE("the checked build aborts on a lock that is out of order, with nobody contending") {
  using Early = Mutex<LockRank::kSharing>;
  CHECK(status_of(lock_both<Early, LeafMutex>) == 0);
  CHECK(aborted(status_of(lock_both<LeafMutex, Early>)));
  CHECK(aborted(status_of(lock_both<Early, Early>)));
}

TEST_CASE("the checked build aborts on a heap whose records contradict each other") {
  const auto grow_after = [](size_t damage) {
    Heap& heap = host_heap_of_a_new_runtime();
    const Address block = allocate(runtime(), heap, 2 * kMiB, nullptr);
    PoolArena::pool_at(block)->find(block)->size += damage;
    return allocate(runtime(), heap, 64 * kMiB, nullptr) != 0;
  };
  CHECK(status_of([&] { return grow_after(0); }) == 0);
  CHECK(aborted(status_of([&] { return grow_after(kBlockAlignment); })));
}

TEST_CASE("fork handlers run by stage, in whatever order they were added") {
  CHECK(0 == status_of([] {
          static constexpr ForkHandlers kLate{note_fork_step<'A'>, nullptr, note_fork_step<'a'>};
          static constexpr ForkHandlers kEarly{note_fork_step<'B'>, note_fork_step<'p'>,
                                               note_fork_step<'b'>};
          on_fork(ForkStage::kRuntime, kLate);
          on_fork(ForkStage::kContexts, kEarly);
          return status_of([] { return fork_steps == "ABba"; }) == 0 && fork_steps == "ABp";
        }));
}

TEST_CASE("a forked child has a runtime of its own, and frees nothing of its parent's") {
  CHECK(0 == status_of([] {
          Heap& heap = host_heap_of_a_new_runtime();
          const Address block = allocate(runtime(), heap, kMiB, nullptr);
          HostData* data = make_host_data(block);
          word_at(block) = 7;
          const int child = status_of([&] {
            const bool afresh = find_runtime() == nullptr && Heap::of(block) == nullptr;
            const bool inherited = is_inherited(*data) && word_at(block)++ == 7;
            drop_host_data(data);
            return afresh && inherited;
          });
          const bool kept = word_at(block) == 8 && Heap::view(block) && !is_inherited(*data);
          drop_host_data(data);
          return child == 0 && kept && !Heap::view(block);
        }));
}
