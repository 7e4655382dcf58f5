#include "sleep/cuda_hasher.h"

#include <algorithm>

#include "driver/cuda_api.h"
#include "driver/cuda_driver.h"
#include "os/shared_memory.h"

namespace ipcrc {
namespace {

// The driver compiles this, so that no nvcc is needed. A block of 256 threads hashes one part: each
// thread sums every 256th pair of words, and the first then adds up the threads' sums.
static_assert(Hasher::kLargestPart + 16 == 1048592 && sizeof(Range) == 16 && sizeof(Digest) == 32);
constexpr unsigned kHashingThreads = 256;
constexpr char kDigestKernel[] = R"(
.version 6.0
.target sm_50
.address_size 64

.visible .global .align 16 .b8 ipcrc_digest_key[1048592];

.visible .entry ipcrc_digest(.param .u64 parts_at, .param .u64 digests_at) {
  .shared .align 16 .b8 sums[8192];
  .reg .u32 thread, part, slot, last;
  .reg .u64 at, data, size, key, offset, m0, m1, k0, k1, x, y, low, high, a0, a1, b0, b1;
  .reg .pred done;
  mov.u32 thread, %tid.x;
  mov.u32 part, %ctaid.x;
  ld.param.u64 at, [parts_at];
  mad.wide.u32 at, part, 16, at;
  ld.global.v2.u64 {data, size}, [at];
  mov.u64 key, ipcrc_digest_key;
  mul.wide.u32 offset, thread, 16;
  mov.u64 a0, 0;
  mov.u64 a1, 0;
  mov.u64 b0, 0;
  mov.u64 b1, 0;
next_pair:
  setp.ge.u64 done, offset, size;
  @done bra add_up;
  add.u64 at, data, offset;
  ld.global.cs.v2.u64 {m0, m1}, [at];
  add.u64 at, key, offset;
  ld.global.nc.v2.u64 {k0, k1}, [at];
  add.u64 x, m0, k0;
  add.u64 y, m1, k1;
  mad.lo.cc.u64 a0, x, y, a0;
  madc.hi.u64 a1, x, y, a1;
  ld.global.nc.v2.u64 {k0, k1}, [at + 16];
  add.u64 x, m0, k0;
  add.u64 y, m1, k1;
  mad.lo.cc.u64 b0, x, y, b0;
  madc.hi.u64 b1, x, y, b1;
  add.u64 offset, offset, 4096;
  bra next_pair;
add_up:
  mov.u32 last, sums;
  mad.lo.u32 slot, thread, 32, last;
  st.shared.v2.u64 [slot], {a0, a1};
  st.shared.v2.u64 [slot + 16], {b0, b1};
  bar.sync 0;
  setp.ne.u32 done, thread, 0;
  @done ret;
  add.u32 last, last, 8160;
next_thread:
  add.u32 slot, slot, 32;
  ld.shared.v2.u64 {low, high}, [slot];
  add.cc.u64 a0, a0, low;
  addc.u64 a1, a1, high;
  ld.shared.v2.u64 {low, high}, [slot + 16];
  add.cc.u64 b0, b0, low;
  addc.u64 b1, b1, high;
  setp.eq.u32 done, slot, last;
  @!done bra next_thread;
  ld.param.u64 at, [digests_at];
  mad.wide.u32 at, part, 32, at;
  st.global.v2.u64 [at], {a0, a1};
  st.global.v2.u64 [at + 16], {b0, b1};
  ret;
}
)";

class CudaHasher final : public Hasher {
 public:
  explicit CudaHasher(Driver& gpu) : gpu_(gpu), streams_(*gpu.streams()) {
    in_cuda_context(gpu.index(), [this] { load(); });
    // Last, since neither is ever undone.
    stream_ = streams_.create_stream();
    batch_on_gpu_ = streams_.attach(&batch_, sizeof(Batch));
  }

  std::vector<Digest> digests_of(std::span<const Range> parts) override {
    std::vector<Digest> digests;
    digests.reserve(parts.size());
    while (!parts.empty()) {
      const size_t count = std::min(parts.size(), Batch::kParts);
      std::ranges::copy(parts.first(count), batch_.parts);
      in_cuda_context(gpu_.index(), [&] { hash_batch(count); });
      digests.insert(digests.end(), batch_.digests, batch_.digests + count);
      parts = parts.subspan(count);
    }
    return digests;
  }

 private:
  // The kernel reads and writes this in host memory, so hashing takes none of the GPU's.
  struct Batch {
    static constexpr size_t kParts = 1 << 14;

    Range parts[kParts];
    Digest digests[kParts];
  };

  void load() {
    CUmodule module = nullptr;
    api_.check(api_.cuModuleLoadData(&module, kDigestKernel), "load its hashing kernel");
    api_.check(api_.cuModuleGetFunction(&kernel_, module, "ipcrc_digest"), "find that kernel");
    api_.check(api_.cuModuleGetGlobal(&key_on_gpu_, nullptr, module, "ipcrc_digest_key"),
               "find that kernel's key");
  }

  void hash_batch(size_t count) {
    if (!key_is_there_)
      streams_.copy(stream_, key_on_gpu_, {address_of(key().data()), key().size_bytes()});
    key_is_there_ = true;
    Address parts = batch_on_gpu_ + offsetof(Batch, parts);
    Address digests = batch_on_gpu_ + offsetof(Batch, digests);
    void* arguments[] = {&parts, &digests};
    api_.check(api_.cuLaunchKernel(kernel_, count, 1, 1, kHashingThreads, 1, 1, 0,
                                   static_cast<CUstream>(stream_), arguments, nullptr),
               "hash GPU memory");
    const Streams::Event done = streams_.record_event(stream_);
    streams_.await_event(done);
    streams_.discard_event(done);
  }

  const CudaApi& api_ = *CudaApi::get();
  Driver& gpu_;
  Streams& streams_;
  const SharedMemory batch_memory_{create_memory_file("ipcrc-digests", sizeof(Batch)),
                                   sizeof(Batch)};
  Batch& batch_ = *batch_memory_.as<Batch>();
  Address batch_on_gpu_ = 0;
  StreamHandle stream_ = nullptr;
  CUfunction kernel_ = nullptr;
  CUdeviceptr key_on_gpu_ = 0;
  bool key_is_there_ = false;
};

}  // namespace

std::unique_ptr<Hasher> make_cuda_hasher(Driver& gpu) {
  return std::make_unique<CudaHasher>(gpu);
}

}  // namespace ipcrc
