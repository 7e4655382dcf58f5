#include "window/channel.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <bit>
#include <climits>

namespace ipcrc {
namespace {

// The futex is the low half of the word.
static_assert(std::endian::native == std::endian::little);

// An answer that is on its way comes sooner than a sleeping thread wakes.
constexpr Duration kSpin = std::chrono::microseconds(20);

}  // namespace

void Channel::signal() {
  sent.fetch_add(1);
  if (waiting.load() != 0) ::syscall(SYS_futex, &sent, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
}

bool Channel::take(Duration limit) {
  const Time began = Clock::now();
  while (true) {
    uint64_t turn = taken.load();
    const uint64_t seen = sent.load();
    if (seen > turn) {
      if (taken.compare_exchange_strong(turn, turn + 1)) return true;
      continue;
    }
    const Duration waited = Clock::now() - began;
    if (waited >= limit) return false;
    if (waited < kSpin) continue;
    const auto left = std::chrono::nanoseconds(limit - waited).count();
    const timespec timeout{left / 1'000'000'000, left % 1'000'000'000};
    waiting.fetch_add(1);
    ::syscall(SYS_futex, &sent, FUTEX_WAIT, static_cast<uint32_t>(seen), &timeout, nullptr, 0);
    waiting.fetch_sub(1);
  }
}

}  // namespace ipcrc
