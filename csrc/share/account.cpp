#include "share/account.h"

namespace ipcrc {

Hold* Account::find(const BlockId& block) {
  const auto entry = holds_.find(static_cast<Slot>(block.slot));
  return entry != holds_.end() && entry->second.block.id == block ? &entry->second : nullptr;
}

Hold& Account::use(const BlockRef& block, Driver& home) {
  const auto slot = static_cast<Slot>(block.id.slot);
  const auto [entry, is_new] = holds_.try_emplace(slot, Hold{*this, block, home});
  Hold& hold = entry->second;
  if (is_new && records) {
    records->table.mark(slot);
    if (!records->ledger.confirm(slot, block.id.generation)) {
      release(hold);
      throw stale_message(block);
    }
  }
  // Our mark keeps the slot at the hold's generation, so any other is past.
  if (hold.block.id != block.id) throw stale_message(block);
  if (hold.block.range != block.range) throw bad_message("does not match its block");
  ++hold.uses;
  return hold;
}

void Account::release(Hold& hold) {
  const auto slot = static_cast<Slot>(hold.block.id.slot);
  let_go(std::move(hold.cover), hold.block.range);
  holds_.erase(slot);
  if (Table* mine = table()) {
    mine->release(slot);
    ring_bell();
  }
}

void Account::let_go(Cover cover, Range range) {
  cover.clear();
  // The cache would now be all that keeps the memory alive.
  if (owner_gone()) remote.imports().release_idle(range);
}

void Account::spend(Spend spend) {
  if (Table* mine = table()) {
    if (!mine->spends().push(spend)) throw table_full();
    ring_bell();
  } else {
    spend_own_copy(spend);
  }
}

void Account::forward(const Hold& hold, CreditId credit, Terms terms) {
  update_forwards();
  const BlockId& block = hold.block.id;
  if (Table* mine = table()) {
    if (!mine->forwards().push({credit, block.generation, terms.ttl.count(),
                                static_cast<Slot>(block.slot), terms.reads})) {
      throw table_full();
    }
    ring_bell();
  }
  forwards_.add(credit, {block, hold.block.range, hold.cover}, terms);
}

void Account::ring_bell() {
  if (records->table.take_listener()) remote.link().tell(Packet(Bell{}));
}

ShareError Account::table_full() const {
  return {ShareError::Kind::kTimeout,
          remote.peer().describe() +
              " has not looked at two million of this process's opens and sends. If it is stopped, "
              "continue it and try again; nothing was lost."};
}

void Account::spend_own_copy(Spend spend) {
  forwards_.spend(spend, [this](auto& credit, uint32_t) {
    if (credit.reads == 0) let_go(std::move(credit.subject.cover), credit.subject.range);
  });
}

Time Account::update_forwards() {
  if (records) records->table.echoes().take_all([this](Spend spend) { spend_own_copy(spend); });
  for (const CreditId credit : forwards_.expired()) spend_own_copy({credit, Spend::kAll});
  return forwards_.next_expiry();
}

const Cover* Account::forwarded_cover(CreditId credit, const BlockId& block) const {
  const auto* forward = forwards_.find(credit);
  return forward && forward->subject.block == block ? &forward->subject.cover : nullptr;
}

uint64_t Account::forwarded_reads(const BlockId& block) const {
  uint64_t reads = 0;
  for (const auto& [id, credit] : forwards_.all()) {
    if (credit.subject.block == block) reads += credit.reads;
  }
  return reads;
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

}  // namespace ipcrc
