// A credit is the reads that one message has left. A spent credit is erased, so resending costs no
// memory.
#pragma once

#include <algorithm>
#include <set>
#include <unordered_map>
#include <vector>

#include "ipc/wire/ledger.h"

namespace ipcrc {

// How often, and for how long, a message keeps its block alive.
struct Terms {
  static constexpr Duration kForever = Duration::max();

  uint32_t reads = 1;
  Duration ttl = kForever;
  Time sent = Clock::now();
};

// Not thread-safe. `Subject` says what a credit keeps alive.
template <class Subject>
class Credits {
 public:
  struct Credit {
    Subject subject;
    uint32_t reads;
    Time sent;
    Time expires;
  };

  // Returns false if the id is in use.
  bool add(CreditId id, Subject subject, Terms terms) {
    const Time expires = terms.ttl < kNever - terms.sent ? terms.sent + terms.ttl : kNever;
    if (!by_id_.try_emplace(id, Credit{std::move(subject), terms.reads, terms.sent, expires})
             .second) {
      return false;
    }
    if (expires != kNever) by_expiry_.emplace(expires, id);
    return true;
  }

  // Calls spent(credit, reads taken), with the credit's reads lowered already. A message may be
  // opened more often than it has reads, so an unknown credit is no error.
  template <class Spent>
  void spend(Spend spend, Spent spent) {
    const auto entry = by_id_.find(spend.credit);
    if (entry == by_id_.end()) return;
    Credit& credit = entry->second;
    const auto taken = static_cast<uint32_t>(std::min<uint64_t>(spend.reads, credit.reads));
    credit.reads -= taken;
    spent(credit, taken);
    if (credit.reads > 0) return;
    if (credit.expires != kNever) by_expiry_.erase({credit.expires, spend.credit});
    by_id_.erase(entry);
  }

  const Credit* find(CreditId id) const {
    const auto entry = by_id_.find(id);
    return entry == by_id_.end() ? nullptr : &entry->second;
  }

  const std::unordered_map<CreditId, Credit>& all() const { return by_id_; }
  Time next_expiry() const { return by_expiry_.empty() ? kNever : by_expiry_.begin()->first; }

  std::vector<CreditId> expired() const {
    std::vector<CreditId> ids;
    if (by_expiry_.empty()) return ids;
    const Time now = Clock::now();
    for (const auto& [expires, id] : by_expiry_) {
      if (expires > now) break;
      ids.push_back(id);
    }
    return ids;
  }

  std::vector<CreditId> older_than(Duration age) const {
    const Time now = Clock::now();
    std::vector<CreditId> ids;
    for (const auto& [id, credit] : by_id_) {
      if (now - credit.sent >= age) ids.push_back(id);
    }
    return ids;
  }

 private:
  std::unordered_map<CreditId, Credit> by_id_;
  std::set<std::pair<Time, CreditId>> by_expiry_;
};

}  // namespace ipcrc
