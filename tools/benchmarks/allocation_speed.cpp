// Times whichever CUDA allocator is installed, from C++, where Python's overhead can't hide it.
#include <c10/cuda/CUDACachingAllocator.h>

#include <chrono>
#include <cmath>
#include <future>
#include <latch>
#include <random>

namespace {

constexpr size_t kLiveBlocks = 1000;
constexpr size_t kRequests = 100'000;

// Replaces random blocks of a live set with others of 512 B to 8 MiB.
double time_one_thread(c10::cuda::CUDAStream stream, unsigned seed, std::latch& start) {
  // A thread that launches kernels has a context. One without pays microseconds for each call.
  C10_CUDA_CHECK(c10::cuda::SetDevice(stream.device_index(), /*force=*/true));
  c10::cuda::setCurrentCUDAStream(stream);
  std::mt19937 random(seed);
  std::vector<c10::DataPtr> live(kLiveBlocks);
  std::vector<std::pair<c10::DataPtr*, size_t>> requests;
  while (requests.size() < kRequests) {
    const double exponent = std::uniform_real_distribution<double>(9, 23)(random);
    requests.emplace_back(&live[random() % kLiveBlocks], static_cast<size_t>(std::exp2(exponent)));
  }
  c10::Allocator& allocator = *c10::cuda::CUDACachingAllocator::get();
  start.arrive_and_wait();
  const auto began = std::chrono::steady_clock::now();
  for (const auto& [block, size] : requests) *block = allocator.allocate(size);
  return (std::chrono::steady_clock::now() - began) /
         std::chrono::duration<double, std::nano>(kRequests);
}

}  // namespace

// The mean for one allocation and one free, each thread on a stream of its own.
extern "C" double nanoseconds_per_allocation(unsigned threads) {
  static std::vector<c10::cuda::CUDAStream> streams;
  while (streams.size() < threads) streams.push_back(c10::cuda::getStreamFromPool());
  std::latch start(threads);
  std::vector<std::future<double>> times;
  for (unsigned i = 0; i < threads; ++i) {
    times.push_back(
        std::async(std::launch::async, time_one_thread, streams[i], i, std::ref(start)));
  }
  double sum = 0;
  for (auto& time : times) sum += time.get();
  return sum / threads;
}
