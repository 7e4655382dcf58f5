#include "os/process_watch.h"

#include <doctest/doctest.h>
#include <signal.h>
#include <spawn.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "eventually.h"

using namespace ipcrc;
using namespace std::chrono_literals;

namespace {

struct Sleeper {
  Sleeper() {
    const char* arguments[] = {"sleep", "60", nullptr};
    REQUIRE(::posix_spawnp(&pid, "sleep", nullptr, nullptr, const_cast<char**>(arguments),
                           environ) == 0);
  }
  ~Sleeper() {
    ::kill(pid, SIGKILL);
    ::waitpid(pid, nullptr, 0);
  }
  Descriptor pidfd() const {
    return Descriptor(static_cast<int>(::syscall(SYS_pidfd_open, pid, 0)));
  }

  pid_t pid = 0;
};

}  // namespace

TEST_CASE("a process is gone when it has exited, not when its socket closes") {
  for (const bool with_pidfd : {true, false}) {
    CAPTURE(with_pidfd);
    const Sleeper peer;
    ProcessWatch watch({with_pidfd ? peer.pidfd() : Descriptor()}, 0, peer.pid, 1h);
    watch.note_hang_up();
    CHECK(never([&] { return watch.gone(); }));
    ::kill(peer.pid, SIGKILL);
    CHECK(eventually([&] { return watch.gone(); }));
  }
}

TEST_CASE_FIXTURE(Sleeper, "a process is seen stopped only while it is") {
  const ProcessWatch watch({}, 0, pid);
  CHECK_FALSE(watch.is_seen_stopped());
  ::kill(pid, SIGSTOP);
  CHECK(eventually([&] { return watch.is_seen_stopped(); }));
  ::kill(pid, SIGCONT);
  CHECK(eventually([&] { return !watch.is_seen_stopped(); }));
}

TEST_CASE_FIXTURE(Sleeper, "a process that lives on after hanging up is gone after the grace") {
  for (const pid_t known_as : {pid, 0}) {
    ProcessWatch watch({}, 0, known_as, 10ms);
    CHECK(never([&] { return watch.gone(); }));
    watch.note_hang_up();
    CHECK(eventually([&] { return watch.gone(); }));
  }
}
