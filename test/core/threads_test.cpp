// Races. These mean most under ThreadSanitizer.
#include <random>

#include "heap_fixture.h"
#include "process_fixture.h"

using namespace ipcrc;

namespace {

template <class Body>
void in_threads(int count, Body body) {
  std::vector<std::jthread> threads;
  for (int i = 0; i < count; ++i) threads.emplace_back(body, i);
}

}  // namespace

TEST_CASE_FIXTURE(HeapFixture, "threads allocate, free each other's blocks and empty the cache") {
  struct Held {
    std::mutex mutex;
    Address address = 0;
    uint64_t pattern = 0;
  };
  std::vector<Held> shelf(64);
  std::atomic<int> wrong = 0;
  in_threads(4, [&](int thread) {
    std::mt19937_64 random(thread);
    const StreamHandle own = stream_number(thread / 2), other = stream_number(1 - thread / 2);
    for (int step = 0; step < 3000; ++step) {
      Held& held = shelf[random() % shelf.size()];
      std::unique_lock lock(held.mutex);
      if (held.address != 0) {
        wrong += word_at(held.address) != held.pattern || Heap::free(held.address).size == 0;
      }
      held.address = allocate(8 + random() % (size_t{1} << random() % 23), own);
      word_at(held.address) = held.pattern = random();
      if (step % 5 == 0) {
        driver.launch(other);
        Heap::record_stream(held.address, {&driver, other});
      }
      lock.unlock();
      if (step % 7 == 0) driver.run(own);
      if (step % 200 == 0) heap.release_free_extents();
      if (step % 300 == 0) heap.statistics().reset_peaks();
    }
  });
  CHECK(wrong == 0);
  for (Held& held : shelf) Heap::free(held.address);
  heap.release_free_extents();
  validate();
  CHECK(active() + reserved() == 0);
  CHECK(heap.statistics().read()(Gauge::kAllocatedBlocks).raised == 4 * 3000);
}

TEST_CASE("opens, forwards, revokes and frees race, and no open sees another block's data") {
  Process processes[3];
  struct Posted {
    std::mutex mutex;
    std::optional<Message> message;
    uint64_t pattern = 0;
  };
  std::vector<Posted> mailboxes(8);
  std::atomic<int> wrong = 0, opened = 0, stale = 0;
  const auto post = [](Posted& posted, Message message, uint64_t pattern) {
    std::lock_guard lock(posted.mutex);
    posted.message = std::move(message);
    posted.pattern = pattern;
  };
  in_threads(6, [&](int thread) {
    std::mt19937_64 random(thread);
    Process& self = processes[thread % 3];
    for (int step = 0; step < 1500; ++step) {
      Posted& posted = mailboxes[random() % mailboxes.size()];
      if (step % 50 == 0) self.node.revoke_older_than({});
      if (step % 170 == 0) empty_cache(self.runtime);
      if (random() % 3 == 0) {
        const uint64_t pattern = random();
        const Address block = self.make(pattern, size_t{512} << random() % 14);
        post(posted, self.send(block), pattern);
        Heap::free(block);
        continue;
      }
      std::unique_lock lock(posted.mutex);
      const std::optional<Message> message = posted.message;
      const uint64_t pattern = posted.pattern;
      lock.unlock();
      if (!message) continue;
      const auto error = error_of([&] {
        const auto ref = self.open(*message);
        std::this_thread::yield();
        wrong += reinterpret_cast<Word&>(word_in(ref)).load() != pattern;
        if (random() % 2) {
          post(mailboxes[random() % mailboxes.size()], self.send(ref->bytes().start), pattern);
        }
      });
      (!error ? opened : error == ShareError::Kind::kStaleMessage ? stale : wrong)++;
    }
  });
  CHECK(wrong == 0);
  CHECK(opened > 500);
  CHECK(stale > 100);
  for (Process& process : processes) process.node.revoke_older_than({});
  for (Process& process : processes) CHECK(process.allocated_after_collect() == 0);
}
