#include "ipc/holder/account.h"

namespace ipcrc {

Hold* Account::find(const BlockId& block) {
  const auto entry = holds_.find(static_cast<Slot>(block.slot));
  return entry != holds_.end() && entry->second.generation == block.generation ? &entry->second
                                                                               : nullptr;
}

Hold& Account::use(const BlockRef& block, Stream stream) {
  const auto [entry, is_new] = holds_.try_emplace(block.id.slot, *this, block, stream);
  Hold& hold = entry->second;
  if (is_new && records) {
    records->table.mark(hold.slot);
    if (!records->ledger.confirm(hold.slot, hold.generation)) {
      release(hold);
      throw stale_message(block);
    }
  }
  // Our mark keeps the slot at the hold's generation, so any other is past.
  if (hold.generation != block.id.generation) throw stale_message(block);
  if (hold.owners_range != block.range) throw bad_message("does not match its block");
  hold.add_stream(stream);
  ++hold.uses;
  return hold;
}

void Account::release(Hold& hold) {
  if (remote.connection().inherited()) return;
  const Slot slot = hold.slot;
  const Range range = hold.owners_range;
  const bool wanted_asleep = hold.any_import([](const Import& import) {
    return import.residence() && import.residence()->has_sleepers();
  });
  holds_.erase(slot);
  if (wanted_asleep) remote.cache().release_idle_of_sleepers(range);
  unmap_if_owner_gone(range);
  if (HolderTable* mine = table()) {
    mine->release(slot);
    wake_owner();
  }
}

// Call this after dropping the imports under `range`.
void Account::unmap_if_owner_gone(Range range) {
  // With the owner gone, the cache would be all that keeps the memory alive.
  if (owner_gone()) remote.cache().release_idle(range);
}

void Account::spend(Spend spend) {
  if (HolderTable* mine = table()) {
    if (!mine->spends().push(spend)) throw table_full();
    wake_owner();
  } else {
    spend_own_copy(spend);
  }
}

void Account::spend_forwarded(const Peer& sender, Spend spend) {
  forget_echoed();
  const uint64_t position = records ? records->table.spends().pushed() : 0;
  if (table()) this->spend(spend);
  unechoed_.push_back({sender, spend, position});
}

void Account::forget_echoed() {
  const uint64_t taken = records ? records->table.spends().taken() : 0;
  while (!unechoed_.empty() && unechoed_.front().position < taken) unechoed_.pop_front();
}

std::vector<Account::ForwardSpend> Account::take_unechoed() {
  forget_echoed();
  std::vector<ForwardSpend> spends(unechoed_.begin(), unechoed_.end());
  unechoed_.clear();
  return spends;
}

BlockRef Account::forward(const Hold& hold, CreditId credit, Terms terms) {
  const Membership& membership = hold.membership();
  if (membership.asleep) throw asleep_here(membership.region->tag);
  update_forwards();
  const BlockRef block = hold.block(remote.peer());
  if (HolderTable* mine = table()) {
    if (!mine->forwards().push(
            {credit, hold.generation, terms.ttl.count(), hold.slot, terms.reads})) {
      throw table_full();
    }
    wake_owner();
  }
  forwards_.add(credit, {block.id, block.range, hold.imports(), membership}, terms);
  count_forwarded(block.id, terms.reads);
  return block;
}

void Account::wake_owner() {
  if (records->table.disarm_doorbell()) remote.connection().tell(Doorbell{});
}

ShareError Account::table_full() const {
  return {ShareError::Kind::kTimeout,
          remote.peer().describe() +
              " has not looked at two million of this process's opens and sends. If it is stopped, "
              "continue it and try again; nothing was lost."};
}

void Account::spend_own_copy(Spend spend) {
  forwards_.spend(spend, [this](auto& credit, uint32_t taken) {
    count_forwarded(credit.subject.block, -int64_t{taken});
    if (credit.reads > 0) return;
    credit.subject.imports.clear();
    remote.cache().release_idle_of_sleepers(credit.subject.range);
    unmap_if_owner_gone(credit.subject.range);
  });
}

void Account::redeem(CreditId credit) {
  update_forwards();
  if (forwards_.find(credit) == nullptr) throw no_reads_left();
  spend_own_copy({credit, 1});
}

void Account::for_each_user(const Driver& home, const std::function<void(const User&)>& visit) {
  update_forwards();
  for (auto& [slot, hold] : holds_) {
    if (hold.home() != &home) continue;
    const ImportList imports = hold.imports();
    for (Membership* one : hold.memberships()) visit({*one, hold.owners_range, imports, true});
  }
  for (const auto& [id, credit] : forwards_.all()) {
    const Forwarded& sent = credit.subject;
    if (&sent.imports[0]->driver() == &home)
      visit({sent.membership, sent.range, sent.imports, false});
  }
}

Time Account::update_forwards() {
  if (records) records->table.echoes().take_all([this](Spend spend) { spend_own_copy(spend); });
  for (const CreditId credit : forwards_.expired()) spend_own_copy({credit, Spend::kAll});
  return forwards_.next_expiry();
}

const ImportList* Account::forwarded_imports(CreditId credit, const BlockId& block) const {
  const auto* forward = forwards_.find(credit);
  return forward && forward->subject.block == block ? &forward->subject.imports : nullptr;
}

void Account::count_forwarded(const BlockId& block, int64_t reads) {
  if (!forwarded_reads_) return;
  const auto entry = forwarded_reads_->try_emplace({block.slot, block.generation}).first;
  if ((entry->second += reads) == 0) forwarded_reads_->erase(entry);
}

uint64_t Account::forwarded_reads(const BlockId& block) {
  if (!forwarded_reads_) {
    forwarded_reads_.emplace();
    for (const auto& [id, credit] : forwards_.all()) {
      count_forwarded(credit.subject.block, credit.reads);
    }
  }
  const auto entry = forwarded_reads_->find({block.slot, block.generation});
  return entry == forwarded_reads_->end() ? 0 : entry->second;
}

size_t Account::revoke_older_than(Duration age) {
  update_forwards();
  const std::vector<CreditId> old = forwards_.older_than(age);
  for (const CreditId credit : old) {
    spend({credit, Spend::kAll});
    spend_own_copy({credit, Spend::kAll});
  }
  return old.size();
}

void Account::add_to(UsageSummary& summary) const {
  using Kind = UsageSummary::Kind;
  const bool gone = owner_gone();
  for (const auto& [slot, hold] : holds_) {
    if (hold.home() == nullptr) continue;
    summary.row(gone ? Kind::kOrphaned : Kind::kHeld, *hold.home(), remote.peer().pid)
        .add(hold.owners_range.size, gone);
  }
  // A living owner counts these itself.
  if (!gone) return;
  for (const auto& [id, credit] : forwards_.all()) {
    UsageSummary::Row& row = summary.row(Kind::kUnopened, credit.subject.imports[0]->driver());
    row.add(credit.subject.range.size, true);
    row.note_age(Clock::now() - credit.sent);
  }
}

}  // namespace ipcrc
