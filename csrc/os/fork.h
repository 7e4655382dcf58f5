// All that happens at a fork, in one fixed order. Nothing else calls pthread_atfork.
#pragma once

namespace ipcrc {

// After a fork the stages run in this order, and before it in the reverse one.
enum class ForkStage {
  // The child lets go of CUDA's files. It is first because the parent's kernels last until then.
  kContexts,
  // The parent keeps the host storages that the child inherits.
  kHeirs,
  // The child forgets its parent's heaps, peers and descriptors.
  kRuntime,
  // The child closes the tables' files. KVTensor's library has a registry of its own for these two.
  kTables,
  // The child forgets the threads that were working on tables.
  kTableThreads,
  kCount,
};

// Any may be null. The child has only the forking thread, so `in_child` takes no lock.
struct ForkHandlers {
  using Handler = void (*)() noexcept;

  Handler before = nullptr;
  Handler in_parent = nullptr;
  Handler in_child = nullptr;
};

// `handlers` must last as long as the process. A later call for the same stage replaces them.
void on_fork(ForkStage stage, const ForkHandlers& handlers);

}  // namespace ipcrc
