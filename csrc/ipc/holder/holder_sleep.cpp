// The part of Holder that follows received blocks into sleep and out of it.
#include "ipc/holder/holder.h"
#include "os/interrupt.h"

namespace ipcrc {
namespace {

// The part of `import` that `block` lies on, counted from the import's start.
Range part_under(Range block, const Import& import) {
  const Range part = overlap(block, import.range());
  return {part.start - import.range().start, part.size};
}

bool is_in(std::span<const Region* const> regions, const Membership& membership) {
  return std::ranges::find(regions, membership.region) != regions.end();
}

}  // namespace

struct Holder::Falling {
  ImportCache* cache = nullptr;
  std::shared_ptr<Import> import;
  Range kept;
  bool ordered = false;
  bool stays_awake = false;
};

void Holder::join_sleeping(Hold& hold, const Opening& opening, Lock& lock, Time deadline) {
  ImportCache& cache = hold.account.remote.cache();
  while (true) {
    ResidencePtr sleeping;
    for (const auto& import : hold.imports()) {
      if (cache.try_wake(*import)) continue;
      sleeping = import->residence();
      if (opening.of_publication)
        sleeping->fall_asleep(nullptr, part_under(hold.owners_range, *import));
    }
    if (!sleeping) return hold.join(opening.region, /*asleep=*/false);
    residences_.poke();
    if (opening.of_publication) return hold.join(opening.region, /*asleep=*/true);
    if (sleeping->is_saved() || sleeping->use_by_others() == Residence::Use::kWork) {
      throw asleep_everywhere(sleeping->region());
    }
    // Another process has restored it, and our follower is getting the memory.
    if (Clock::now() >= deadline) throw wake_timed_out(sleeping->region());
    lock.unlock();
    std::this_thread::sleep_for(EventLoop::kPollStep);
    loop_.run_signal_handlers();
    lock.lock();
  }
}

std::set<Driver*> Holder::homes() {
  std::set<Driver*> homes;
  for (const auto& account : all_accounts()) {
    for (const auto& import : account->remote.cache().cached({0, SIZE_MAX})) {
      if (!import->driver().is_absent()) homes.insert(&import->driver());
    }
  }
  return homes;
}

// The awake imports on which the orders would leave no block awake.
std::vector<Holder::Falling> Holder::find_falling(const Driver& home,
                                                  std::span<const SleepOrder> orders) {
  std::map<const Import*, Falling> seen;
  for (const auto& [name, account] : accounts_) {
    ImportCache& cache = account->remote.cache();
    account->for_each_user(home, [&](const Account::User& user) {
      const Membership& now = user.membership;
      const auto order = std::ranges::find(orders, now.region, &SleepOrder::region);
      const bool ordered = order != orders.end();
      const bool keep = now.asleep ? now.keep : ordered && order->keep;
      for (const auto& import : user.imports) {
        Falling& one = seen[import.get()];
        one = {&cache, import, keep ? hull(one.kept, part_under(user.range, *import)) : one.kept,
               one.ordered || ordered, one.stays_awake || !(now.asleep || ordered)};
      }
    });
  }
  std::vector<Falling> falling;
  for (auto& [import, one] : seen) {
    if (one.ordered && !one.stays_awake && !import->is_asleep()) falling.push_back(std::move(one));
  }
  return falling;
}

std::vector<Parting> Holder::plan_sleep(const Driver& home, std::span<const SleepOrder> orders) {
  std::vector<Parting> plan;
  std::lock_guard lock(mutex_);
  for (const Falling& one : find_falling(home, orders)) {
    if (one.import->residence()) plan.push_back({one.import->residence(), one.kept});
  }
  return plan;
}

Holder::Slept Holder::sleep(const Driver& home, std::span<const SleepOrder> orders,
                            ExtentId newest_inherited) {
  Slept slept;
  std::lock_guard lock(mutex_);
  const std::vector<Falling> falling = find_falling(home, orders);
  for (const auto& [name, account] : accounts_) {
    account->for_each_user(home, [&](const Account::User& user) {
      const auto order = std::ranges::find(orders, user.membership.region, &SleepOrder::region);
      if (order == orders.end() || user.membership.asleep) return;
      user.membership = {order->region, /*asleep=*/true, order->keep};
    });
  }
  for (const Falling& one : falling) {
    const ResidencePtr& residence = one.import->residence();
    if (one.import->local_id() <= newest_inherited) continue;
    // Without a descriptor, the memory would be lost if all who are awake died.
    if (!residence || !residence->can_hand_over()) {
      (one.import->is_classic() ? slept.classic_bytes : slept.stuck_bytes) +=
          one.import->range().size;
      continue;
    }
    one.cache->put_to_sleep(*one.import, one.kept);
    slept.residences.push_back(residence);
    slept.released_bytes += one.import->range().size;
  }
  return slept;
}

std::vector<ResidencePtr> Holder::sleeping(const Driver& home,
                                           std::span<const Region* const> regions) {
  std::set<ResidencePtr> found;
  std::lock_guard lock(mutex_);
  for (const auto& [name, account] : accounts_) {
    account->for_each_user(home, [&](const Account::User& user) {
      for (const auto& import : user.imports) {
        if (import->is_asleep() && is_in(regions, user.membership))
          found.insert(import->residence());
      }
    });
  }
  return {found.begin(), found.end()};
}

void Holder::wake(const Driver& home, std::span<const Region* const> regions) {
  std::vector<Falling> woken;
  std::lock_guard lock(mutex_);
  try {
    for (const auto& [name, account] : accounts_) {
      ImportCache& cache = account->remote.cache();
      account->for_each_user(home, [&](const Account::User& user) {
        if (!is_in(regions, user.membership)) return;
        for (const auto& import : user.imports) {
          if (!import->is_asleep()) continue;
          woken.push_back({&cache, import, import->residence()->kept()});
          if (!cache.try_wake(*import)) throw wake_timed_out(user.membership.region->tag);
        }
      });
    }
  } catch (...) {
    for (const Falling& one : woken) one.cache->put_to_sleep(*one.import, one.kept);
    throw;
  }
  for (const auto& [name, account] : accounts_) {
    account->for_each_user(home, [&](const Account::User& user) {
      if (is_in(regions, user.membership)) user.membership.asleep = false;
    });
  }
}

ImportList Holder::imports_under(Range bytes) {
  std::lock_guard lock(mutex_);
  const Hold* hold = find_hold(bytes);
  ImportList imports = hold ? hold->imports() : ImportList();
  std::erase_if(imports, [&](const auto& import) {
    return overlap(bytes, {import->to_local(import->range().start), import->range().size}).size ==
           0;
  });
  return imports;
}

void Holder::release_idle_of_sleepers() {
  tick();
  for (const auto& account : all_accounts()) account->remote.cache().release_idle_of_sleepers();
}

void Holder::add_to(const Driver& home, SharedByRegion& regions) {
  std::lock_guard lock(mutex_);
  for (const auto& [name, account] : accounts_) {
    std::optional<std::map<uint32_t, Peer>> others;
    account->for_each_user(home, [&](const Account::User& user) {
      if (user.membership.region == &Opening::kNeverSleeping) return;
      SharedInRegion& shared = regions[user.membership.region];
      if (user.is_hold) shared.received_bytes += user.range.size;
      for (const auto& import : user.imports) {
        const ResidencePtr& residence = import->residence();
        if (!residence || !shared.residences.insert(residence).second) continue;
        if (!others) others = residence->table()->others();
        for (const auto& [seat, peer] : *others) {
          if (residence->is_awake_in(seat)) shared.awake_pids.insert(peer.pid);
        }
      }
    });
  }
}

}  // namespace ipcrc
