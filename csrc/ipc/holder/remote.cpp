#include "ipc/holder/remote.h"

namespace ipcrc {

Remote::Remote(Endpoint& endpoint, const Peer& peer)
    : peer_(peer),
      connection_(Connection::connect(endpoint, peer, [cache = cache_](const ExtentRecord& extent) {
        cache->forget(extent);
      })) {}

ImportList fetch(ImportCache& cache, Connection& source, Driver& driver, Fetch request,
                 Time deadline) {
  const BlockRef& block = request.block;
  ImportList imports;
  for (Address from = block.range.start; from < block.range.end();) {
    ImportList known = cache.cached({from, block.range.end() - from});
    known.resize(std::min(known.size(), kExtentsInAPacket));
    request.from = from;
    request.known = {};
    std::transform(known.begin(), known.end(), request.known.begin(),
                   [](const auto& import) { return import->id(); });

    Packet answer = source.ask(request, deadline);
    size_t next_file = 0;
    for (const ExtentRecord& record : answer.as<Extents>().records) {
      if (record.id == 0) break;
      if (!record.range.contains({from, 1})) throw bad_message("drew extents with a gap");
      const auto same = std::find_if(known.begin(), known.end(),
                                     [&](const auto& import) { return import->id() == record.id; });
      imports.push_back(same != known.end() ? *same
                                            : cache.add(driver, block.arena, record,
                                                        answer.take_file(next_file++)));
      from = record.range.end();
    }
    if (from <= request.from) throw bad_message("drew no extents");
  }
  if (!ImportCache::covers(imports, block)) throw bad_message("does not match its block");
  return imports;
}

}  // namespace ipcrc
