#include "team.h"

#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <climits>
#include <memory>
#include <utility>
#include <cstdlib>

namespace headrace {
namespace {
Index env(const char* n, Index d) { const char* v = getenv(n); return v ? atol(v) : d; }

const std::int64_t kHelperSpin = env("HS", 50'000), kLeaderSpin = env("LS", 100'000), kTurn = env("TURN", 500'000);
// A helper steals from this many ranges, including its own. The leader looks at all of them.
constexpr Index kHelperRanges = 4;

std::int64_t now() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

void relax() {
#ifdef __x86_64__
  __builtin_ia32_pause();
#endif
}

}  // namespace

void Team::Counter::add(std::uint32_t amount) {
  value += amount;
  if (sleepers) syscall(SYS_futex, &value, FUTEX_WAKE_PRIVATE, INT_MAX);
}

void Team::Counter::wait_while(std::uint32_t seen, std::int64_t spin_nanoseconds) {
  for (const std::int64_t deadline = now() + spin_nanoseconds; value == seen; relax()) {
    if (now() < deadline) continue;
    ++sleepers;
    syscall(SYS_futex, &value, FUTEX_WAIT_PRIVATE, seen, nullptr);
    --sleepers;
  }
}

Team& Team::of_size(Index threads) {
  static std::unique_ptr<Team> team;
  threads = std::max<Index>(threads, 1);
  if (!team || team->size != threads) team = std::make_unique<Team>(threads);
  return *team;
}

Team::Team(Index threads) : size(threads), ranges_(threads) {
  for (Index thread = 1; thread < size; ++thread) helpers_.emplace_back(&Team::help, this, thread);
}

Team::~Team() {
  is_stopping_ = true;
  loops_.add(1);
  for (std::thread& helper : helpers_) helper.join();
}

// A thread takes its own items, and then steals from the following threads' ranges.
template <class AfterEach>
void Team::take_items(Index thread, Index ranges, AfterEach after_each) {
  for (Index distance = 0; distance < ranges; ++distance) {
    const Index owner = (thread + distance) % size;
    std::atomic<std::uint64_t>& range = ranges_[owner].word;
    // An exchange succeeds only on the current word, so a late helper never takes a stale item.
    for (std::uint64_t word = range; std::uint32_t(word) < word >> 32;) {
      if (!range.compare_exchange_weak(word, word + 1)) continue;
      const Index index = std::uint32_t(word++);
      call_(body_, {index, owner, index + 1 == Index(word >> 32)});
      after_each();
    }
  }
}

void Team::run(Index items, void (*call)(const void*, Item), const void* body) {
  if (items == 1) return call(body, {0, 0, true});
  call_ = call, body_ = body;
  std::uint32_t goal = finished_.value + items;
  for (Index thread = 0; thread < size; ++thread) {
    const std::uint64_t first = items * thread / size, end = items * (thread + 1) / size;
    ranges_[thread].word.store(end << 32 | first, std::memory_order_release);
  }
  loops_.add(1);
  take_items(0, size, [&] { --goal; });
  for (std::uint32_t seen; (seen = finished_.value) != goal;) finished_.wait_while(seen, kLeaderSpin);
}

void Team::help(Index thread) {
  std::int64_t turn_ends = now() + kTurn;
  for (std::uint32_t loop; loop = loops_.value, !is_stopping_; loops_.wait_while(loop, kHelperSpin)) {
    std::uint32_t done = 0;
    take_items(thread, std::min(size, kHelperRanges), [&] {
      if (++done, now() < turn_ends) return;
      finished_.add(std::exchange(done, 0));
      sched_yield();
      turn_ends = now() + kTurn;
    });
    if (done) finished_.add(done);
  }
}

}  // namespace headrace
