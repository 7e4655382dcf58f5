#include "ipc/holder/holder.h"

#include "os/report.h"

namespace ipcrc {
namespace {

bool is_idle(Stream stream) {
  Streams* streams = stream.driver->streams();
  return streams == nullptr || streams->state(stream.handle) == Streams::State::kIdle;
}

}  // namespace

Holder::Holder(Endpoint& endpoint, Residences& residences, StreamFences& fences,
               Gates::Timeout timeout)
    : endpoint_(endpoint),
      residences_(residences),
      fences_(fences),
      gates_(timeout),
      dropped_(fences) {}

const std::shared_ptr<Account>& Holder::account_with(const Peer& peer) {
  auto entry = accounts_.find(peer.name);
  if (entry == accounts_.end() ||
      (!entry->second->records && entry->second->remote.connection().failed())) {
    entry = accounts_.insert_or_assign(peer.name, std::make_shared<Account>(endpoint_, peer)).first;
  }
  if (entry->second->remote.peer() != peer) throw bad_message("names a peer wrongly");
  return entry->second;
}

// Waits for the peer's welcome. The account has no records if it is gone.
std::shared_ptr<Account> Holder::reach(const Peer& peer, Time deadline) {
  std::unique_lock lock(mutex_);
  const std::shared_ptr<Account> account = account_with(peer);
  if (account->records) return account;
  lock.unlock();
  auto records = account->remote.connection().await_welcome(deadline);
  lock.lock();
  if (records && !account->records) account->records = std::move(records);
  return account;
}

Hold& Holder::hold(const Message& message, Driver& home, Stream stream, const Opening& opening,
                   Time deadline) {
  const BlockRef& block = message.block;
  std::shared_ptr<Account> reached;
  std::unique_lock lock(mutex_);
  Account* account = find_account(block.id.owner);
  if (account == nullptr || !account->records) {
    lock.unlock();
    reached = reach(block.id.owner, deadline);
    account = reached.get();
    lock.lock();
  }
  // From here on the hold keeps the account.
  Hold& hold = account->use(block, stream);
  try {
    if (hold.range().start == 0) {
      // Without the ledger, only a forwarder can say that the block was not retired.
      auto single = account->records ? account->remote.cache().find_single(block) : nullptr;
      // Classic memory is open for one GPU's kernels, so an idle mapping for another is replaced.
      if (single && single->is_classic() && single->opener() != stream.driver) [[unlikely]] {
        single.reset();
        account->remote.cache().release_idle(block.range);
      }
      if (single || block.id.owner == self_) {
        place(hold, {&single, single ? 1u : 0u});
      } else {
        lock.unlock();
        const bool vouched = opening.of_publication;
        const FetchTarget target{account->remote.cache(), home, &residences_,
                                 vouched ? DescriptorBudget::kNeeded : DescriptorBudget::kOptional,
                                 stream.driver};
        ImportList imports = map(*account, target, message, vouched, deadline);
        lock.lock();
        // Another thread may have been quicker.
        if (hold.range().start == 0) place(hold, imports);
      }
    }
    join(hold, opening, lock, deadline);
    return hold;
  } catch (...) {
    if (!lock) lock.lock();
    end_use(hold);
    throw;
  }
}

void Holder::place(Hold& hold, std::span<std::shared_ptr<Import>> imports) {
  if (!imports.empty() && imports[0]->is_classic()) openers_.insert(imports[0]->opener());
  hold.map(imports);
  // Only a forged message can name two blocks at one address.
  if (*by_address_.emplace_hint(by_address_.end(), &hold) != &hold) {
    throw bad_message("does not match its block");
  }
}

ImportList Holder::map(Account& account, const FetchTarget& target, const Message& message,
                       bool vouched, Time deadline) {
  const BlockRef& block = message.block;
  const Delivery& delivery = message.delivery;
  if (account.records || vouched) {
    if (ImportList imports = target.cache.cached(block.range);
        ImportCache::covers(imports, block)) {
      return imports;
    }
  }
  const Fetch request{block, delivery.credit, account.records != nullptr, 0, 0, {}};
  for (const Peer& peer : {block.id.owner, delivery.sender}) {
    const std::shared_ptr<Account> source = reach(peer, deadline);
    try {
      return fetch(target, source->remote.connection(), request, deadline);
    } catch (const ShareError&) {
      if (!source->remote.connection().closed_by_now()) throw;
    }
  }
  throw owner_gone(block);
}

ImportList Holder::map_uncached(Hold& hold, Message message, Time deadline) {
  std::unique_lock lock(mutex_);
  const ImportList cached = hold.imports();
  lock.unlock();
  if (cached.empty()) return {};
  // Shrink the arena, so that only the addresses of the block's extents are reserved.
  const Address start = cached.front()->range().start;
  message.block.arena = {start, cached.back()->range().end() - start};
  ImportCache uncached;
  const FetchTarget target{uncached, *hold.home(), nullptr, DescriptorBudget::kOptional,
                           cached.front()->opener()};
  return map(hold.account, target, message, /*vouched=*/false, deadline);
}

std::pair<Hold*, std::vector<Driver*>> Holder::hold_again(const BlockId& block,
                                                          const Opening& opening, Time deadline) {
  Lock lock(mutex_);
  Account* account = find_account(block.owner);
  Hold* hold = account ? account->find(block) : nullptr;
  if (hold == nullptr) throw bad_message("is for a block that is not open in this process");
  std::vector<Driver*> drivers = hold->cached_for();
  ++hold->uses;
  try {
    join(*hold, opening, lock, deadline);
  } catch (...) {
    if (!lock) lock.lock();
    end_use(*hold);
    throw;
  }
  return {hold, std::move(drivers)};
}

void Holder::note_cached_for(Hold& hold, Driver& driver) {
  std::lock_guard lock(mutex_);
  hold.note_cached_for(driver);
}

void Holder::order(Hold& hold, const Delivery& delivery, Stream stream, Time deadline) {
  for (const PeerFence& fence : delivery.fences) {
    if (stream.driver->streams() == nullptr) throw bad_message("has a fence for host memory");
    const bool lost = fence.value == PeerFence::kLost;
    const std::shared_ptr<const PeerRecords> peer =
        lost ? nullptr : records_of(fence.peer, deadline);
    if (!peer) {
      // The sender's own fence comes after those that it waited for, and so implies them.
      if (!lost && fence.peer != delivery.sender) continue;
      gates_.give_up(fence.peer);
      std::lock_guard lock(mutex_);
      hold.add_awaited({nullptr, fence});
      continue;
    }
    if (peer->has_passed(fence)) continue;
    if (is_capturing(stream)) {
      throw ShareError(ShareError::Kind::kOther,
                       "this tensor is still being written by its sender, and a graph can't "
                       "capture the wait for that. Open it before the capture begins.");
    }
    fences_.end_bursts();
    gates_.hold_back(stream, peer, fence);
    std::lock_guard lock(mutex_);
    hold.add_awaited({peer, fence});
  }
}

void Holder::spend_in(Account& account, const Delivery& delivery, uint64_t reads) {
  const Spend spend{delivery.credit, reads};
  if (delivery.sender == delivery.block.owner) return account.spend(spend);
  account.spend_forwarded(delivery.sender, spend);
  if (account.owner_gone()) pass_on_unechoed(account);
}

void Holder::pass_on_unechoed(Account& account) {
  for (const auto& [sender, spend, position] : account.take_unechoed()) {
    if (sender == self_) {
      account.spend_own_copy(spend);
      continue;
    }
    try {
      account_with(sender)->remote.connection().tell(SpentOrphan{account.remote.peer(), spend});
    } catch (const std::exception& error) {
      // The open has succeeded, and its other messages are spent.
      report(sender.describe() + " could not be told that its message was opened, and keeps that " +
             "memory until it revokes the message: " + error.what());
    }
  }
}

void Holder::spend(const Delivery& delivery, uint64_t reads, Time deadline) {
  const std::shared_ptr<Account> account = reach(delivery.block.owner, deadline);
  std::lock_guard lock(mutex_);
  spend_in(*account, delivery, reads);
}

void Holder::spend(std::span<const Message> messages, Time deadline) {
  std::unique_lock lock(mutex_);
  for (const Message& message : messages) {
    Account* account = find_account(message.block.id.owner);
    if (account != nullptr && (account->records || account->owner_gone())) {
      spend_in(*account, message.delivery, 1);
      continue;
    }
    lock.unlock();
    spend(message.delivery, 1, deadline);
    lock.lock();
  }
}

void Holder::redeem(const Message& message, Time deadline) {
  const Delivery& delivery = message.delivery;
  const Redeem request{delivery.block, delivery.credit,
                       Delivery::expiry_after(deadline - Clock::now())};
  for (const Peer& peer : {delivery.block.owner, delivery.sender}) {
    if (peer == self_) return redeem_orphan(delivery.block.owner, delivery.credit);
    try {
      reach(peer, deadline)->remote.connection().ask(request, deadline).as<Redeemed>();
      return;
    } catch (const ShareError& error) {
      if (error.kind() != ShareError::Kind::kPeerGone) throw;
    }
  }
  throw owner_gone(message.block);
}

void Holder::redeem_orphan(const Peer& owner, CreditId credit) {
  std::lock_guard lock(mutex_);
  Account* account = find_account(owner);
  if (account == nullptr) throw no_reads_left();
  account->redeem(credit);
}

void Holder::drop(Hold& hold, Stream current) {
  // If recording a fence fails, the block stays held until we exit, which is safe.
  const bool idle = is_idle(current);
  std::unique_lock lock(mutex_);
  // The end of a foreign capture, or of one that failed, is not announced.
  if (dropped_.has_put_off() && !is_capturing(current) &&
      fences_.captures().of(*current.driver).try_pause()) {
    resume_drops();
  }
  if (idle && hold.has_only(current)) return end_use(hold);
  StreamSet streams = hold.streams();
  lock.unlock();
  streams.add(current);
  FenceSet fences;
  fences.add(fences_, streams);
  lock.lock();
  if (fences.passed()) return end_use(hold);
  dropped_.add(&hold, std::move(fences));
  loop_.wake_by(Clock::now() + EventLoop::kPollStep);
}

void Holder::undo(Hold& hold) {
  std::lock_guard lock(mutex_);
  end_use(hold);
}

void Holder::end_use(Hold& hold) {
  if (--hold.uses > 0) return;
  if (const auto entry = by_address_.find(&hold); entry != by_address_.end() && *entry == &hold) {
    by_address_.erase(entry);
  }
  Account& account = hold.account;
  account.release(hold);
  if (account.owner_gone() && !account.in_use()) loop_.wake_by(Clock::now());
}

void Holder::release_passed() {
  dropped_.take_passed([this](Hold* hold) { end_use(*hold); });
}

Account* Holder::find_account(const Peer& peer) {
  const auto entry = accounts_.find(peer.name);
  return entry != accounts_.end() && entry->second->remote.peer() == peer ? entry->second.get()
                                                                          : nullptr;
}

Hold* Holder::find_hold(Range bytes) {
  const auto after = by_address_.upper_bound(bytes.start);
  if (after == by_address_.begin()) return nullptr;
  Hold* hold = *std::prev(after);
  return hold->range().contains(bytes) ? hold : nullptr;
}

bool Holder::has(Range bytes) {
  std::lock_guard lock(mutex_);
  return find_hold(bytes) != nullptr;
}

void Holder::record_stream(Address address, Stream stream) {
  std::lock_guard lock(mutex_);
  if (Hold* hold = find_hold({address, 1})) hold->add_stream(stream);
}

std::optional<uint64_t> Holder::references(Address address, Time deadline) {
  std::unique_lock lock(mutex_);
  const Hold* hold = find_hold({address, 1});
  if (hold == nullptr) return std::nullopt;
  const BlockId block{hold->account.remote.peer(), hold->slot, hold->generation};
  const std::shared_ptr<Account> account = accounts_.at(block.owner.name);
  lock.unlock();
  try {
    return account->remote.connection()
        .ask(Inquire{block, self_, 0}, deadline)
        .as<References>()
        .references;
  } catch (const ShareError& error) {
    if (error.kind() != ShareError::Kind::kPeerGone) throw;
  }
  // Only the owner knew of the other holders.
  lock.lock();
  pass_on_unechoed(*account);
  account->update_forwards();
  return 1 + account->forwarded_reads(block);
}

Message Holder::forward(Range bytes, CreditId credit, Terms terms) {
  std::lock_guard lock(mutex_);
  const Hold* hold = find_hold(bytes);
  if (hold == nullptr || !hold->home()) throw std::invalid_argument("this memory is not shareable");
  const BlockRef block = hold->account.forward(*hold, credit, terms);
  return {block, {block.range.start + (bytes.start - hold->range().start), bytes.size}, {}};
}

std::vector<PeerFence> Holder::note_send(Address address, Stream stream) {
  std::lock_guard lock(mutex_);
  Hold* hold = find_hold({address, 1});
  if (hold == nullptr) return {};
  if (stream.lasts) hold->add_stream(stream);
  return hold->still_awaited();
}

References Holder::inquire(const Delivery& delivery, Time deadline) {
  const Inquire inquiry{delivery.block, delivery.sender, delivery.credit};
  return reach(delivery.block.owner, deadline)
      ->remote.connection()
      .ask(inquiry, deadline)
      .as<References>();
}

std::vector<ExportableExtent> Holder::exportable_extents(const Fetch& request) {
  const BlockRef& block = request.block;
  std::lock_guard lock(mutex_);
  Account* account = find_account(block.id.owner);
  if (account == nullptr) throw owner_gone(block);
  // A living owner would not know of the new holder, and could reuse the block under it. A dying
  // one closes its sockets in any order.
  if (!request.registered && !account->remote.connection().closed_by_now() &&
      endpoint_.rendezvous.connect(block.id.owner)) {
    throw ShareError(
        ShareError::Kind::kOther,
        "this block's owner, " + block.id.owner.describe() +
            ", can't be reached from here. Give all three processes one TORCH_IPCRC_DIR.");
  }
  const ImportList* forwarded = account->forwarded_imports(request.credit, block.id);
  const Hold* hold = account->find(block.id);
  const ImportList imports = forwarded ? *forwarded : hold ? hold->imports() : ImportList();
  if (imports.empty()) throw owner_gone(block);
  return account->remote.cache().exportable_extents(imports);
}

void Holder::spent_orphan(const SpentOrphan& notice) {
  std::lock_guard lock(mutex_);
  if (Account* account = find_account(notice.owner)) account->spend_own_copy(notice.spend);
}

bool Holder::has_notices() {
  return std::ranges::any_of(all_accounts(), [](const auto& account) {
    return account->remote.connection().has_notices();
  });
}

bool Holder::awaits_streams() {
  std::lock_guard lock(mutex_);
  return dropped_.needs_polling();
}

Time Holder::tick() {
  std::lock_guard lock(mutex_);
  release_passed();
  Time due = dropped_.needs_polling() ? Clock::now() + EventLoop::kPollStep : kNever;
  // A separate list, since pass_on_unechoed() may add to `accounts_`.
  std::vector<std::shared_ptr<Account>> orphaned;
  for (auto entry = accounts_.begin(); entry != accounts_.end();) {
    Account& account = *entry->second;
    due = std::min(due, account.update_forwards());
    if (!account.owner_gone()) {
      ++entry;
      continue;
    }
    account.remote.cache().release_idle();
    // A thread that is about to open something has a pointer of its own.
    const bool done = !account.in_use() && entry->second.use_count() == 1;
    // Poll until gone() is true, which closes the watch's descriptors.
    if (!done && account.records && !account.records->watch.gone()) {
      due = std::min(due, account.records->watch.next_poll());
    }
    orphaned.push_back(entry->second);
    entry = done ? accounts_.erase(entry) : std::next(entry);
  }
  for (const auto& account : orphaned) pass_on_unechoed(*account);
  return due;
}

void Holder::resume_after_capture() {
  std::lock_guard lock(mutex_);
  resume_drops();
}

void Holder::resume_drops() {
  dropped_.resume_after_capture();
  release_passed();
  if (dropped_.needs_polling()) loop_.wake_by(Clock::now() + EventLoop::kPollStep);
}

std::vector<std::shared_ptr<Account>> Holder::all_accounts() {
  std::lock_guard lock(mutex_);
  std::vector<std::shared_ptr<Account>> all;
  for (const auto& [name, account] : accounts_) all.push_back(account);
  return all;
}

void Holder::release_idle_imports() {
  tick();
  for (const auto& account : all_accounts()) account->remote.cache().release_idle();
  finish_closes(kNever);
}

void Holder::finish_closes(Time deadline) {
  std::unique_lock lock(mutex_);
  const std::set<Driver*> openers = openers_;
  lock.unlock();
  for (Driver* opener : openers) opener->classic()->finish_closes(deadline);
}

void Holder::add_to(UsageSummary& summary) {
  std::lock_guard lock(mutex_);
  for (const auto& [name, account] : accounts_) account->add_to(summary);
}

size_t Holder::imported_bytes(const Driver& driver, bool asleep) {
  size_t bytes = 0;
  for (const auto& account : all_accounts()) {
    bytes += account->remote.cache().bytes(driver, asleep);
  }
  return bytes;
}

size_t Holder::revoke_older_than(Duration age) {
  std::lock_guard lock(mutex_);
  size_t count = 0;
  for (const auto& [name, account] : accounts_) count += account->revoke_older_than(age);
  return count;
}

size_t Holder::unopened() {
  std::lock_guard lock(mutex_);
  size_t count = 0;
  for (const auto& [name, account] : accounts_) {
    account->update_forwards();
    count += account->unopened();
  }
  return count;
}

}  // namespace ipcrc
