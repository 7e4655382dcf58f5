#include "ipc/holder/remote.h"

namespace ipcrc {

Remote::Remote(Endpoint& endpoint, const Peer& peer)
    : peer_(peer),
      connection_(Connection::connect(endpoint, peer, [cache = cache_](const ExtentRecord& extent) {
        cache->forget(extent);
      })) {}

ImportList fetch(const FetchTarget& target, Connection& source, Fetch request, Time deadline) {
  const auto& [cache, driver, residences, budget, user] = target;
  const BlockRef& block = request.block;
  Residences::TablePtr table = residences ? residences->find_table(block.id.owner.name) : nullptr;
  ImportList imports;
  for (Address from = block.range.start; from < block.range.end();) {
    ImportList known = cache.cached({from, block.range.end() - from});
    known.resize(std::min(known.size(), kExtentsInAPacket));
    request.from = from;
    request.has_seat = table || !residences;
    request.known = {};
    std::transform(known.begin(), known.end(), request.known.begin(),
                   [](const auto& import) { return import->id(); });

    Packet answer = source.ask(request, deadline);
    const Extents extents = answer.as<Extents>();
    size_t next_file = 0;
    if (extents.has_table && residences) {
      table = residences->open_table(block.id.owner.name, answer.take_file(next_file++));
    }
    for (const ExtentRecord& record : extents.records) {
      if (record.id == 0) break;
      if (!record.range.contains({from, 1})) throw bad_message("drew extents with a gap");
      const auto same = std::find_if(known.begin(), known.end(),
                                     [&](const auto& import) { return import->id() == record.id; });
      const bool has_file = record.edition != ExtentRecord::kNoFile;
      Descriptor file = has_file ? answer.take_file(next_file++) : Descriptor();
      if (same != known.end()) {
        imports.push_back(*same);
      } else if (record.is_classic) {
        imports.push_back(cache.add_classic(driver, user ? *user : driver, block.arena, record));
      } else if (has_file || (table && record.entry != ExtentRecord::kNoEntry)) {
        imports.push_back(cache.add(driver, block.arena, record, std::move(file), table, budget));
      } else {
        throw bad_message("drew an extent without its memory");
      }
      from = record.range.end();
    }
    if (from <= request.from) throw bad_message("drew no extents");
  }
  if (!ImportCache::covers(imports, block)) throw bad_message("does not match its block");
  return imports;
}

}  // namespace ipcrc
