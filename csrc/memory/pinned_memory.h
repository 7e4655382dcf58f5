// Host memory that GPUs can reach. Each backing is registered as a whole, and a copy can't span
// two.
//
// Its extents start on a huge page. Unmapping one waits for the GPU: see Streams::detach().
#pragma once

#include "driver/host_driver.h"
#include "memory/backing.h"

namespace ipcrc {

class PinnedMemory final : public MemorySource {
 public:
  struct Timing {
    void add(Duration time);

    Duration total{}, shortest{}, longest{};
    int64_t count = 0;
  };
  struct Timings {
    Timing pinning, unpinning;
  };

  // `host` has reserved the addresses. Memory that one GPU has attached is pinned for all. With no
  // `gpu` it is only made resident.
  PinnedMemory(HostDriver& host, Streams* gpu) : host_(host), gpu_(gpu) {}

  bool is_shareable() const override { return false; }
  Capacity capacity() override;
  size_t granularity() override;
  std::unique_ptr<Backing> create(size_t size) override;
  // On the pages of a memory file from `offset` on, which keep their contents. The descriptor is
  // needed until the backing is mapped.
  std::unique_ptr<Backing> create_on(const Descriptor& file, size_t offset);
  // Whether so much can be pinned, and leave the program something to allocate.
  bool has_room_for(size_t size) override;

  Timings timings();
  void reset_extremes();
  void reset_totals();

 private:
  class Pages;

  void note(Timing Timings::* timing, Time began);

  HostDriver& host_;
  Streams* const gpu_;
  LeafMutex mutex_;
  Timings timings_;
};

}  // namespace ipcrc
