// The threads that share a kernel's work.
//
// The calling thread leads: it runs the kernel's serial code, and offers each loop's items to its
// helpers. It waits only for items that a helper has begun, and never for a helper to arrive. A
// helper that has lost its core therefore holds nothing up, and the leader does its share.
#pragma once

#include <atomic>
#include <cstdint>
#include <ctime>
#include <thread>
#include <type_traits>
#include <vector>

namespace headrace {

using Index = std::int64_t;

struct Item {
  Index index;
  // Each thread owns a range of adjacent items, and takes them in order so that it can prefetch.
  Index owner;
  bool ends_range;
};

class Team {
 public:
  // Returns the process's team, after giving it this many threads, including the caller's. Python's
  // global lock ensures that it has one leader at a time.
  static Team& of_size(Index threads);

  explicit Team(Index threads);
  ~Team();

  const Index size;

  // Calls call(body, item) once for each item, and returns when all of the calls have.
  void run(Index items, void (*call)(const void*, Item) noexcept, const void* body);

  // Has the helpers sleep until the next loop without spinning first, to free their cores at once.
  void rest() { loops_.spins = false; }

 private:
  // The low half of the word is the range's next item, and the high half is its end.
  struct alignas(64) Range {
    std::atomic<std::uint64_t> word = 0;
  };

  // A number that threads can wait on. They spin briefly, and then sleep to free their cores.
  struct alignas(64) Counter {
    std::atomic<std::uint32_t> value = 0, sleepers = 0;
    std::atomic<bool> spins = true;

    void add(std::uint32_t amount);
    void wait_while(std::uint32_t seen);
  };

  template <class AfterEach>
  void take_items(Index thread, Index ranges, AfterEach after_each);
  void help(Index thread);

  std::vector<Range> ranges_;
  Counter loops_, finished_;
  // A helper reads these only while it holds an item, and the leader cannot move on until then.
  alignas(64) void (*call_)(const void*, Item) = nullptr;
  const void* body_ = nullptr;
  std::atomic<int> leaders_core_ = -1;
  std::atomic<clockid_t> leaders_clock_ = 0;  // This clock counts the leader's CPU time.
  std::atomic<bool> is_stopping_ = false;
  std::vector<std::thread> helpers_;
};

namespace {

// Calls `body` with each item, or with its index if that is what it takes.
template <class Body>
void parallel_for(Team& team, Index items, const Body& body) {
  const auto call = [](const void* erased, Item item) noexcept {
    const Body& typed = *static_cast<const Body*>(erased);
    if constexpr (std::is_invocable_v<Body, Item>)
      typed(item);
    else
      typed(item.index);
  };
  team.run(items, call, &body);
}

}  // namespace
}  // namespace headrace
