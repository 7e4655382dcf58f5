// Stops a member of a publication at every step of a sleep, a wake, an attach, a read and a write.
// Another member goes on for a moment, and the first is then killed or continued.
#include <doctest/doctest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <iostream>

#include "eventually.h"
#include "puppet.h"

using namespace ipcrc;

namespace {

using enum Command::Verb;

// The runs mostly wait, so this many processes share them.
constexpr uint64_t kCrews = 12;

struct Trial {
  Command::Verb verb;
  // What a second member does while the victim is stopped, if anything.
  std::optional<Command::Verb> meanwhile;
  bool victim_is_owner;
  bool killed;
};

void require(bool condition, const char* promise) {
  if (!condition) throw std::runtime_error(promise);
}

class Crew {
 public:
  // Version 1 is in the memory, and an older one in the backup.
  explicit Crew(const Trial& trial)
      : trial_(trial),
        victim_(cast_[trial.victim_is_owner ? 0 : 1]),
        second_(cast_[trial.victim_is_owner ? 1 : 0]) {
    cast_[0].run({kMake, 0});
    cast_[0].run({kPublish, name_});
    cast_[0].run({kSleep});
    cast_[0].run({kWake});
    for (Puppet& one : cast_) {
      if (&one != &cast_[0] && (&one != &victim_ || trial.verb != kAttach))
        one.run({kAttach, name_});
    }
    second_.run({kWriteNext});
    if (trial.verb == kReadWhole || trial.verb == kWriteNext) return;
    for (Puppet& one : cast_) {
      if (&one != &victim_ || trial.verb == kWake) one.run({kSleep});
    }
  }

  // Returns false if the victim has fewer steps.
  bool interrupt_at(uint64_t step) {
    victim_.begin({trial_.verb, name_, {}, step});
    std::optional<Answer> answer = victim_.await();
    if (answer) return judge(trial_.verb, *answer), false;
    if (trial_.meanwhile) {
      second_.begin({*trial_.meanwhile});
      second_.has_answered(std::chrono::milliseconds(5));
    }
    trial_.killed ? victim_.kill() : victim_.resume();
    if (!trial_.killed) judge(trial_.verb, victim_.await().value());
    if (trial_.meanwhile) judge(*trial_.meanwhile, second_.await().value());
    return true;
  }

  void check_promises() {
    Puppet& third = cast_[2];
    for_each_survivor([&](Puppet& one) { require(!one.run({kWake}).error, "a wake failed"); });
    const Answer read = third.run({kReadWhole});
    judge(kReadWhole, read);
    require(read.error || read.number >= written_, "a complete write was lost");
    const uint64_t version = second_.run({kWriteNext}).number;
    for_each_survivor([&](Puppet& one) {
      require(one.run({kReadWhole}).number == version, "two members have different memory");
    });
    for_each_survivor([](Puppet& one) { one.run({kSleep}); });
    for_each_survivor([](Puppet& one) {
      require(eventually([&] { return one.run({kExtents}).number == 0; }), "memory stayed behind");
    });
    third.run({kWake});
    require(third.run({kReadWhole}).number == version, "the backup is wrong");
    for_each_survivor([](Puppet& one) { one.run({kClose}); });
    require(third.run({kAttach, name_}).number == 0, "the name outlived its members");
  }

 private:
  void judge(Command::Verb verb, const Answer& answer) {
    const bool writer_died = trial_.verb == kWriteNext && trial_.killed;
    if (verb == kReadWhole && writer_died && answer.error == ShareError::Kind::kIncompleteUpdate)
      return;
    require(!answer.error, "a call failed");
    require(verb != kReadWhole || answer.number != UINT64_MAX, "half an update was read as whole");
    require(verb != kAttach || answer.number == 1, "the name was not found");
    if (verb == kWriteNext) written_ = std::max(written_, answer.number);
  }

  template <class Visit>
  void for_each_survivor(Visit visit) {
    for (Puppet& one : cast_) {
      if (one.alive()) visit(one);
    }
  }

  const Trial trial_;
  const uint64_t name_ = Peer::random().name;
  std::array<Puppet, 3> cast_;
  Puppet &victim_, &second_;
  uint64_t written_ = 1;
};

// Returns how many of the steps `first`, `first` + kCrews and so on it has interrupted.
int run_crew(const Trial& trial, uint64_t first) noexcept {
  int runs = 0;
  try {
    for (bool reached = true; reached; runs += reached) {
      Crew crew(trial);
      reached = crew.interrupt_at(first + runs * kCrews);
      crew.check_promises();
    }
    return runs;
  } catch (const std::exception& error) {
    std::cerr << "at step " << first + runs * kCrews << ": " << error.what() << std::endl;
    return -1;
  }
}

void try_every_step(const Trial& trial) {
  INFO("verb ", trial.verb, ", owner ", trial.victim_is_owner, ", killed ", trial.killed);
  std::vector<pid_t> crews;
  for (uint64_t first = 1; first <= kCrews; ++first) {
    if (crews.emplace_back(checked(::fork(), "fork")) == 0)
      ::_exit(std::min(run_crew(trial, first), 100) + 1);
  }
  int steps = 0;
  for (const pid_t crew : crews) {
    int status = 0;
    ::waitpid(crew, &status, 0);
    CHECK((WIFEXITED(status) && WEXITSTATUS(status) > 0));
    steps += WEXITSTATUS(status) - 1;
  }
  CHECK(steps > 5);
}

}  // namespace

TEST_CASE("a member that is killed at any step of a sleep or a wake loses nobody's memory") {
  try_every_step({kSleep, std::nullopt, /*victim_is_owner=*/true, /*killed=*/true});
  try_every_step({kWake, std::nullopt, /*victim_is_owner=*/true, /*killed=*/true});
  try_every_step({kAttach, kWake, /*victim_is_owner=*/false, /*killed=*/true});
}

TEST_CASE(
    "a member that is overtaken at any step of a sleep or a wake ends up on the same memory") {
  try_every_step({kSleep, kWake, /*victim_is_owner=*/false, /*killed=*/false});
  try_every_step({kWake, kWake, /*victim_is_owner=*/false, /*killed=*/false});
}

TEST_CASE("a member that is killed or overtaken at any step of a turn lets nobody read half") {
  for (const bool killed : {true, false}) {
    try_every_step({kWriteNext, kReadWhole, /*victim_is_owner=*/killed, killed});
    try_every_step({kReadWhole, kWriteNext, /*victim_is_owner=*/!killed, killed});
  }
}
