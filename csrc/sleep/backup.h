// The host copy of one region's kept blocks on one device. Not thread-safe.
//
// Neighbouring blocks form a *run*, which lies in one piece in one chunk. So a block's backup can
// be a tensor, and the target of a copy. A run that is the same at the next sleep has the same
// place, and only those of its parts are copied whose digests have changed.
#pragma once

#include <list>

#include "sleep/chunks.h"
#include "sleep/hasher.h"

namespace ipcrc {

// The same bytes on the device and in a backup.
struct BackupSpan {
  Range on_device;
  Address on_host;
  Chunk* chunk;
};

class Backup {
 public:
  // Runs and chunks are cut at the last block boundary within this. Pinning one takes about 20 ms.
  static constexpr size_t kUsualSize = 128 * kMiB;

  struct Run {
    BackupSpan place;
    // One for each part. Empty if it is not known what the chunk has.
    std::vector<Digest> digests = {};
  };
  using Runs = std::vector<Run>;

  struct View {
    Address on_host;
    // The bytes stay there for as long as this lives.
    std::shared_ptr<void> token;
  };

  explicit Backup(ChunkSource source) : source_(source) {}

  size_t bytes() const;

  // These three are the steps of a sleep. If it fails between them, the backup has only `asleep`.

  // Finds places for `blocks`, beside those that are `asleep` already. Both are in the order of
  // addresses. New chunks are left for the caller to pin.
  Runs place(std::span<const Range> blocks, std::span<const Range> asleep);
  // What must be copied, going by `hasher`, which may be null. Gives the runs their new digests.
  static std::vector<BackupSpan> find_changes(Runs& runs, Hasher* hasher);
  void commit(Runs runs);

  std::vector<Chunk*> unpinned_chunks();
  // For `blocks` of the last sleeps, in the order of addresses.
  std::vector<BackupSpan> spans_of(std::span<const Range> blocks) const;
  // Nothing unless `bytes` lie in one run. The run is copied whole at the next sleep.
  std::optional<View> view(Range bytes);

  // Forgets all but `asleep`, and frees the chunks that neither those nor a view has.
  void keep_only(std::span<const Range> asleep);

 private:
  using RunMap = std::map<Address, Run>;

  RunMap runs_within(std::span<const Range> blocks) const;
  void place_in_gaps(Runs& runs);
  void place_in_new_chunks(Runs& runs);
  void free_unused_chunks(const Runs& placed);

  const ChunkSource source_;
  std::list<Chunk> chunks_;
  RunMap runs_;
};

}  // namespace ipcrc
