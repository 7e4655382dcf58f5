#include "os/interrupt.h"

#include <doctest/doctest.h>
#include <signal.h>

#include <atomic>
#include <thread>

using namespace ipcrc;
using namespace std::chrono_literals;

TEST_CASE("Ctrl-C ends a sleep inside the allocator, and no other signal does") {
  for (const int number : {SIGINT, SIGCHLD}) {
    CAPTURE(number);
    const auto before = ::signal(number, [](int) {});
    std::atomic<bool> done = false;
    std::thread sender([&, sleeper = ::pthread_self()] {
      for (; !done; std::this_thread::sleep_for(1ms)) ::pthread_kill(sleeper, number);
    });
    CHECK(sleep_unless_interrupted(number == SIGINT ? 20s : 50ms) == (number != SIGINT));
    done = true;
    sender.join();
    ::signal(number, before);
  }
}
