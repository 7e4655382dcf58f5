#include "ipc/publication/lookup.h"

#include <unistd.h>

#include <thread>

#include "ipc/transport/identity.h"
#include "ipc/transport/survey.h"
#include "os/interrupt.h"

namespace ipcrc {
namespace {

// A member that accepts and then stops must not use up all the time. Each try gets twice as long.
constexpr Duration kFirstTry = std::chrono::milliseconds(100);
constexpr Duration kPatienceForAName = std::chrono::seconds(5);

ShareError name_of_another_user() {
  return {ShareError::Kind::kOther,
          "another user has this name. A publication is for one user: choose another name, or give "
          "each user a TORCH_IPCRC_DIR of their own."};
}

std::optional<FoundPublication> ask_a_member(const Rendezvous& rendezvous, const NameKey& key,
                                             Duration patience) {
  PacketSocket socket;
  try {
    socket = rendezvous.connect_by_key(key);
  } catch (const ShareError& error) {
    throw error.kind() == ShareError::Kind::kOther ? name_of_another_user() : error;
  }
  if (!socket) return std::nullopt;
  if (socket.credentials().uid != ::geteuid()) throw name_of_another_user();
  const Greeting greeting = await_answer(socket, {}, Clock::now() + patience).as<Greeting>();
  const Peer challenge = Peer::random();
  Packet answer = ask_once(rendezvous, {greeting.name, 0, greeting.pid},
                           Packet(Lookup{key, challenge.name}), patience);
  const Found found = answer.as<Found>();
  check_proof(answer.take_file(0), challenge, {});
  FoundPublication result{found.member, std::make_unique<PublicationFile>(answer.take_file(1)), {}};
  for (size_t i = 0; i < found.sockets; ++i) result.sockets.emplace_back(answer.take_file(2 + i));
  return result;
}

}  // namespace

std::optional<FoundPublication> look_up(const Rendezvous& rendezvous, const NameKey& key,
                                        Duration patience) {
  const Time deadline = Clock::now() + patience;
  for (Duration one_try = kFirstTry; Clock::now() < deadline; check_for_interrupt()) {
    try {
      return ask_a_member(rendezvous, key, std::min(one_try, deadline - Clock::now()));
    } catch (const ShareError& error) {
      if (error.kind() == ShareError::Kind::kTimeout) {
        one_try *= 2;
      } else if (error.kind() != ShareError::Kind::kPeerGone) {
        throw;
      }
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  throw ShareError(ShareError::Kind::kTimeout,
                   "the processes that have this publication don't answer. If they are stopped, "
                   "continue them and try again.");
}

std::vector<Socket> take_name(const Rendezvous& rendezvous, const NameKey& key, bool replace) {
  // The name is taken for a moment longer than its last member has it.
  for (const Time deadline = Clock::now() + kPatienceForAName; Clock::now() < deadline;) {
    if (std::vector<Socket> sockets = rendezvous.listen(key); !sockets.empty()) return sockets;
    try {
      if (std::optional<FoundPublication> found = look_up(rendezvous, key, kPatienceForAName)) {
        if (!replace) break;
        if (found->file->records().replaced.exchange(1) == 0) return std::move(found->sockets);
      }
    } catch (const ShareError& error) {
      if (replace || error.kind() != ShareError::Kind::kTimeout) throw;
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
    check_for_interrupt();
  }
  throw ShareError(ShareError::Kind::kNameInUse,
                   "a publication has this name already. Call attach() to use it, or give "
                   "publish() replace=True to take the name from it.");
}

}  // namespace ipcrc
