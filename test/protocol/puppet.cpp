#include "puppet.h"

#include <poll.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>

#include "driver/host_driver.h"
#include "ipc/node.h"
#include "os/step.h"
#include "publishing_fixture.h"
#include "runtime/allocate.h"
#include "runtime/reclaim.h"
#include "runtime/sleep.h"

namespace ipcrc {
namespace {

constexpr size_t kBlockSize = 512;

// In memory that the puppet shares with its parent.
std::atomic<uint64_t>* own_steps_left = nullptr;

void count_step() {
  uint64_t left = own_steps_left->load();
  while (left > 0 && !own_steps_left->compare_exchange_weak(left, left - 1)) {
  }
  if (left == 1) ::raise(SIGSTOP);
}

// Atomic, since ThreadSanitizer can't see an ordering that goes through other processes.
Word& word_at(Address address) {
  return *reinterpret_cast<Word*>(address);
}

size_t count_extents() {
  const auto is_extent = [](const std::string& text) {
    return text.find("ipcrc-extent") != text.npos;
  };
  size_t count = 0;
  std::error_code closed_meanwhile;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd"))
    count += is_extent(std::filesystem::read_symlink(entry, closed_meanwhile));
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) count += is_extent(line);
  return count;
}

class Actor final : private Platform {
 public:
  Answer obey(const Command& command) {
    Answer answer;
    try {
      act(command, answer);
    } catch (const ShareError& error) {
      answer.error = error.kind();
    }
    return answer;
  }

 private:
  void act(const Command& command, Answer& answer) {
    Heap& heap = runtime_.heap(host_);
    const Letter& in = command.letter;
    switch (command.verb) {
      case Command::kMake:
        word_at(block_ = allocate(runtime_, heap, kBlockSize, nullptr)) = command.number;
        return;
      case Command::kSend:
        return send(answer.letter);
      case Command::kFree:
        Heap::free(std::exchange(block_, 0));
        return;
      case Command::kOpen: {
        const Message message = Message::decode({in.handle.data(), in.handle_size},
                                                {in.delivery.data(), in.delivery_size});
        const std::chrono::milliseconds timeout(command.number);
        held_ = std::move(node().open({&message, 1}, timeout).at(0));
        return;
      }
      case Command::kDrop:
        return held_.reset();
      case Command::kRead:
        answer.number = held_ ? word_at(held_->bytes().start).load() : 0;
        return;
      case Command::kCatchUp:
        return catch_up(runtime_);
      case Command::kScribble:
        return scribble(heap);
      case Command::kRevoke:
        answer.number = node().revoke_older_than({});
        return;
      case Command::kAllocated:
        answer.number = heap.statistics().read()(Gauge::kAllocatedBytes).current;
        return;
      case Command::kImported:
        answer.number = node().holder().imported_bytes(host_);
        return;
      case Command::kStopServing:
        node().prepare_to_exit();
        return node().stop_serving();
      case Command::kArm:
        return own_steps_left->store(command.number);
      default:
        answer.number = act_together(command);
    }
  }

  uint64_t act_together(const Command& command) {
    const SleepOrder order{&kDefaultRegion, true};
    const auto first = [this]() -> Word& { return word_at(held_ ? held_->bytes().start : block_); };
    const auto last = [&]() -> Word& { return (&first())[kBlockSize / sizeof(Word) - 1]; };
    switch (command.verb) {
      case Command::kSleep:
        return sleep_regions(runtime_, runtime_.all_heaps(), {&order, 1}).released_bytes;
      case Command::kWake:
        wake_regions(runtime_, runtime_.all_heaps(), {&order.region, 1});
        return 0;
      case Command::kPublish: {
        const Node::Outgoing outgoing{{block_, kBlockSize}, &host_};
        publication_ = publish_block(runtime_, key_for(command.number),
                                     node().send({&outgoing, 1}, 1, {}).at(0));
        return 0;
      }
      case Command::kAttach: {
        Attached attached = attach_block(runtime_, key_for(command.number));
        held_ = std::move(attached.ref);
        return (publication_ = std::move(attached.publication)) != nullptr;
      }
      case Command::kWriteNext: {
        const auto turn = publication_->write(kNever);
        first() = turn->version() + 1;
        step();
        last() = turn->version() + 1;
        turn->end(true);
        return turn->version() + 1;
      }
      case Command::kReadWhole: {
        const auto turn = publication_->read(kNever);
        const uint64_t seen = first();
        step();
        const bool whole = seen == turn->version() && last() == seen;
        turn->end(true);
        return whole ? seen : UINT64_MAX;
      }
      case Command::kClose:
        publication_.reset();
        held_.reset();
        return 0;
      default:
        return count_extents();
    }
  }

  void send(Letter& out) {
    const Node::Outgoing outgoing{{held_ ? held_->bytes().start : block_, kBlockSize}, &host_};
    const Message message = node().send({&outgoing, 1}, 1, std::nullopt).at(0);
    out.handle_size = message.encode_handle().copy(out.handle.data(), out.handle.size());
    out.delivery_size = message.delivery.encode().copy(out.delivery.data(), out.delivery.size());
  }

  // A free block merges with the rest of its extent, so the next one starts where it did.
  void scribble(Heap& heap) {
    collect(runtime_);
    const Address junk = allocate(runtime_, heap, kBlockSize, nullptr);
    word_at(junk) = UINT64_MAX;
    Heap::free(junk);
  }

  Driver* find_driver(const Uuid&) override { return &host_; }
  Driver& driver_at(int) override { return host_; }
  Node& node() { return runtime_.node(); }

  HostDriver host_;
  Runtime runtime_{*this, {}};
  Address block_ = 0;
  std::unique_ptr<HoldRef> held_;
  std::shared_ptr<Publication> publication_;
};

[[noreturn]] void serve_parent(int socket) noexcept {
  ::prctl(PR_SET_PDEATHSIG, SIGKILL);
  on_step = count_step;
  Actor actor;
  Command command;
  while (::recv(socket, &command, sizeof(command), 0) > 0) {
    if (command.stop_at != 0) own_steps_left->store(command.stop_at);
    const Answer answer = actor.obey(command);
    if (command.stop_at != 0) own_steps_left->store(0);
    ::send(socket, &answer, sizeof(answer), 0);
  }
  ::_exit(0);
}

}  // namespace

Puppet::Puppet() {
  steps_left_ = static_cast<std::atomic<uint64_t>*>(::mmap(
      nullptr, sizeof(*steps_left_), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0));
  int ends[2];
  checked(::socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends), "make a socket pair");
  socket_ = Descriptor(ends[0]);
  const Descriptor theirs(ends[1]);
  pid_ = checked(::fork(), "fork");
  if (pid_ != 0) return;
  own_steps_left = steps_left_;
  serve_parent(theirs.get());
}

Puppet::~Puppet() {
  kill();
  ::munmap(steps_left_, sizeof(*steps_left_));
}

void Puppet::begin(const Command& command) {
  checked(static_cast<int>(::send(socket_.get(), &command, sizeof(command), MSG_NOSIGNAL)),
          "send a command");
}

std::optional<Answer> Puppet::await() {
  const Time deadline = Clock::now() + std::chrono::seconds(30);
  while (Clock::now() < deadline) {
    pollfd readable{socket_.get(), POLLIN, 0};
    const timespec moment{0, 100'000};
    if (::ppoll(&readable, 1, &moment, nullptr) > 0) {
      Answer answer;
      if (::recv(socket_.get(), &answer, sizeof(answer), 0) > 0) return answer;
      throw std::runtime_error("a process crashed");
    }
    if (has_stopped()) return std::nullopt;
  }
  throw std::runtime_error("a process hangs");
}

Answer Puppet::run(const Command& command) {
  begin(command);
  // A background thread may have taken the last step just before it was disarmed.
  std::optional<Answer> answer;
  while (!(answer = await())) resume();
  return *answer;
}

bool Puppet::has_answered(Duration patience) {
  pollfd readable{socket_.get(), POLLIN, 0};
  return ::poll(&readable, 1, static_cast<int>(patience / std::chrono::milliseconds(1))) > 0;
}

bool Puppet::has_stopped() {
  siginfo_t info{};
  if (!stopped_ && alive()) ::waitid(P_PID, pid_, &info, WSTOPPED | WNOHANG);
  return stopped_ |= info.si_pid != 0;
}

void Puppet::resume(uint64_t steps) {
  steps_left_->store(steps);
  stopped_ = false;
  ::kill(pid_, SIGCONT);
}

void Puppet::kill() {
  if (!alive()) return;
  ::kill(pid_, SIGKILL);
  ::waitpid(std::exchange(pid_, 0), nullptr, 0);
  stopped_ = false;
}

}  // namespace ipcrc
