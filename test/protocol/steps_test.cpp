// Stops an owner, a forwarder or a holder at every step of the real protocol code. The others go on
// for a while, and it is then killed or continued. tools/break_rules.py shows that this can fail.
#define DOCTEST_CONFIG_IMPLEMENT_WITH_MAIN
#include <doctest/doctest.h>

#include <deque>
#include <map>

#include "eventually.h"
#include "puppet.h"

using namespace ipcrc;

namespace {

using Kind = ShareError::Kind;
using enum Command::Verb;
enum Role { kOwner, kForwarder, kHolder };

constexpr uint64_t kPattern = 0x5eed;

struct Line {
  Role role;
  Command::Verb verb;
  // Which message it sends or opens.
  int letter = 0;
};
using Script = std::vector<Line>;

// What happens to the victim.
struct Plan {
  Role victim;
  uint64_t step;
  // How many lines of the others run while it is stopped.
  size_t overtaken;
  bool killed;
  // If not 0, it goes on for so many steps, and stops again for two more lines.
  uint64_t second_step = 0;
};

class Stage {
 public:
  // Connections and mappings are made, and no service thread runs, so the steps are always the
  // same.
  void warm_up() {
    perform(
        {},
        {{kOwner, kMake}, {kOwner, kSend}, {kForwarder, kOpen}, {kHolder, kOpen}, {kOwner, kFree}});
    for (Puppet& puppet : cast_) puppet.run({kStopServing});
    warm_ = true;
    clear();
  }

  // Returns false if the victim has fewer steps than the plan counts on.
  bool perform(const std::optional<Plan>& plan, const Script& script, const Script& before = {}) {
    lines_.assign(before.begin(), before.end());
    while (!lines_.empty()) run_line(take_line().value());
    lines_.assign(script.begin(), script.end());
    stops_ = 0;
    plan_ = plan;
    if (plan) cast_[plan->victim].run({kArm, plan->step});
    while (const std::optional<Line> line = take_line()) run_line(*line);
    if (plan) disarm(cast_[plan->victim]);
    return stops_ > 0;
  }

  // Whatever is open is intact. Once it is dropped, nothing is left.
  void clear() {
    if (cast_[kOwner].alive()) cast_[kOwner].run({kScribble});
    for (const Role role : {kForwarder, kHolder}) {
      if (!cast_[role].alive()) continue;
      REQUIRE(cast_[role].run({kRead}).number == (has_open_[role] ? kPattern : 0));
      cast_[role].run({kDrop});
    }
    has_open_ = {};
    unread_.clear();
    letters_.clear();
    cast_[kOwner].alive() ? expect_no_block() : expect_no_mapping();
  }

 private:
  void expect_no_block() {
    Puppet& owner = cast_[kOwner];
    // Only a message that died with its sender or its reader may need a revoke.
    if (lost_a_message_) owner.run({kRevoke});
    if (warm_) owner.run({kScribble});
    REQUIRE(eventually([&] { return owner.run({kAllocated}).number == 0; },
                       std::chrono::seconds(warm_ ? 0 : 20)));
  }

  void expect_no_mapping() {
    if (warm_) return;
    for (const Role role : {kForwarder, kHolder}) {
      cast_[role].run({kRevoke});
      REQUIRE(eventually([&] { return cast_[role].run({kImported}).number == 0; }));
    }
  }

  // The first that can run while `stopped` does not. Each role keeps the order of its own lines.
  std::optional<Line> take_line(std::optional<Role> stopped = {}) {
    std::array<bool, 3> blocked = {};
    if (stopped) blocked[*stopped] = true;
    for (auto line = lines_.begin(); line != lines_.end(); ++line) {
      blocked[line->role] |= stopped && line->verb == kOpen && !letters_.contains(line->letter);
      if (blocked[line->role]) continue;
      const Line taken = *line;
      lines_.erase(line);
      return taken;
    }
    return std::nullopt;
  }

  // Returns false if it has to wait for the stopped victim.
  bool run_line(Line line) {
    Puppet& puppet = cast_[line.role];
    if (plan_ && !overtaking_ && cast_[plan_->victim].has_stopped()) interrupt();
    if (!puppet.alive()) return lost_a_message_ |= line.verb == kOpen, true;
    if (line.verb == kOpen && !letters_.contains(line.letter)) return true;
    if (line.verb == kSend && line.role != kOwner && !has_open_[line.role]) return true;

    // An open may need the victim, which may stop at any moment.
    const uint64_t milliseconds = plan_ && line.role != plan_->victim ? 10 : 20'000;
    const Letter letter = line.verb == kOpen ? letters_[line.letter] : Letter();
    puppet.begin({line.verb, line.verb == kMake ? kPattern : milliseconds, letter});
    std::optional<Answer> answer;
    while (puppet.alive() && !(answer = puppet.await())) interrupt();
    if (!answer) return lost_a_message_ |= line.verb == kOpen || line.verb == kSend, true;
    if (answer->error == Kind::kTimeout) return lines_.push_front(line), false;
    judge(line, *answer);
    return true;
  }

  void judge(Line line, const Answer& answer) {
    if (line.verb == kDrop) has_open_[line.role] = false;
    if (line.verb == kSend) letters_[line.letter] = answer.letter, unread_[line.letter] = true;
    if (line.verb == kRead && has_open_[line.role]) REQUIRE(answer.number == kPattern);
    REQUIRE((line.verb == kOpen || !answer.error));
    if (line.verb != kOpen) return;
    const bool had_read = std::exchange(unread_[line.letter], false);
    has_open_[line.role] |= !answer.error;
    if (!answer.error || (answer.error == Kind::kPeerGone && !cast_[kOwner].alive())) return;
    REQUIRE(answer.error == Kind::kStaleMessage);
    REQUIRE_MESSAGE(!had_read, "a block was retired under an unopened message");
  }

  void interrupt() {
    Puppet& victim = cast_[plan_->victim];
    const bool first = ++stops_ == 1;
    overtaking_ = true;
    for (size_t ran = 0; ran < (first ? plan_->overtaken : 2); ++ran) {
      const std::optional<Line> line = take_line(plan_->victim);
      if (!line || !run_line(*line)) break;
    }
    overtaking_ = false;
    plan_->killed ? victim.kill() : victim.resume(first ? plan_->second_step : 0);
  }

  void disarm(Puppet& victim) {
    if (victim.alive()) victim.begin({kArm, 0});
    while (victim.alive() && !victim.await()) interrupt();
    // Its service thread may have taken the last step just before.
    for (int look = 0; look < 2 && victim.alive() && !warm_; ++look) {
      victim.begin({kRead});
      while (victim.alive() && !victim.await()) interrupt();
    }
    plan_.reset();
  }

  std::array<Puppet, 3> cast_;
  bool warm_ = false;
  std::deque<Line> lines_;
  std::optional<Plan> plan_;
  int stops_ = 0;
  bool overtaking_ = false;

  std::map<int, Letter> letters_;
  std::map<int, bool> unread_;
  std::array<bool, 3> has_open_ = {};
  bool lost_a_message_ = false;
};

const Script kChain = {{kOwner, kMake},        {kOwner, kSend, 1},  {kOwner, kFree},
                       {kForwarder, kOpen, 1}, {kOwner, kScribble}, {kForwarder, kSend, 2},
                       {kForwarder, kRead},    {kForwarder, kDrop}, {kOwner, kScribble},
                       {kHolder, kOpen, 2},    {kOwner, kScribble}, {kHolder, kRead},
                       {kHolder, kDrop},       {kOwner, kCatchUp}};

// The one message has no reads left, so only marks and new credits can keep the block.
const Script kSpent = {{kOwner, kMake},
                       {kOwner, kSend, 1},
                       {kForwarder, kOpen, 1},
                       {kForwarder, kDrop},
                       {kOwner, kCatchUp}};
const Script kLateOpen = {
    {kHolder, kOpen, 1}, {kOwner, kFree}, {kOwner, kScribble}, {kHolder, kRead}};
const Script kLateForward = {{kOwner, kFree},     {kForwarder, kOpen, 1}, {kForwarder, kSend, 2},
                             {kForwarder, kDrop}, {kOwner, kScribble},    {kHolder, kOpen, 2}};

std::string describe(const Plan& plan) {
  return "role " + std::to_string(plan.victim) + " stops at step " + std::to_string(plan.step) +
         ", is overtaken by " + std::to_string(plan.overtaken) + " lines, and stops again after " +
         std::to_string(plan.second_step);
}

// Returns the number of steps.
uint64_t kill_at_every_step(Role victim, bool warm, size_t overtaken) {
  for (uint64_t step = 1;; ++step) {
    const Plan plan{victim, step, overtaken, true};
    INFO(describe(plan));
    Stage stage;
    if (warm) stage.warm_up();
    const bool reached = stage.perform(plan, kChain);
    stage.clear();
    if (!reached) return step - 1;
  }
}

// Returns the number of runs.
uint64_t overtake_at_every_step(const Script& script, const Script& before = {}) {
  Stage stage;
  stage.warm_up();
  uint64_t runs = 0;
  for (const Role victim : {kOwner, kForwarder, kHolder}) {
    bool reached = true;
    for (uint64_t step = 1; reached; ++step) {
      for (const auto& [overtaken, second_step] :
           {std::pair{1, 0}, {2, 0}, {3, 0}, {9, 0}, {1, 1}, {1, 2}, {1, 3}, {1, 4}}) {
        const Plan plan{victim, step, size_t(overtaken), false, uint64_t(second_step)};
        INFO(describe(plan));
        reached = stage.perform(plan, script, before);
        stage.clear();
        runs += reached;
      }
    }
  }
  return runs;
}

}  // namespace

TEST_CASE("a process that is overtaken at any step breaks no promise") {
  CHECK(overtake_at_every_step(kChain) > 500);
  CHECK(overtake_at_every_step(kLateOpen, kSpent) > 100);
  CHECK(overtake_at_every_step(kLateForward, kSpent) > 100);
}

TEST_CASE("a process that is killed at any step, with its mappings cached, breaks no promise") {
  for (const Role victim : {kForwarder, kHolder}) {
    for (const size_t overtaken : {0, 9}) CHECK(kill_at_every_step(victim, true, overtaken) > 5);
  }
}

TEST_CASE("a process that is killed at any step from its first contact on breaks no promise") {
  for (const Role victim : {kOwner, kForwarder, kHolder}) {
    CHECK(kill_at_every_step(victim, false, 0) > 10);
  }
}
