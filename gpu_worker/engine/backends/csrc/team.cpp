#include "team.h"

#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <climits>
#include <memory>
#include <utility>

namespace headrace {
namespace {

using Clock = std::chrono::steady_clock;

// This spans the pauses within a step, and is short enough to waste little of a CPU quota.
constexpr std::chrono::microseconds kSpin{200};
// A helper offers its core to other threads this often, between two items. If it ran to the end of
// its time slice, which is 0.7 ms or more, it would be stopped inside an item and the leader would
// have to wait for its next one.
constexpr std::chrono::microseconds kTurn{500};
// A helper takes items from this many ranges, including its own. The leader looks at all of them.
constexpr Index kHelperRanges = 4;

// Tells whether a thread has lately had a core to itself, or nearly so.
class CoreShare {
 public:
  bool is_most(clockid_t thread) {
    timespec spent;
    if (const auto now = Clock::now(); now > since_ + kWindow && !clock_gettime(thread, &spent)) {
      const std::chrono::nanoseconds used(spent.tv_sec * 1'000'000'000 + spent.tv_nsec);
      is_most_ = used - used_ > 0.55 * (now - since_);
      since_ = now, used_ = used;
    }
    return is_most_;
  }

 private:
  static constexpr std::chrono::milliseconds kWindow{30};  // This spans several time slices.
  Clock::time_point since_ = {};
  std::chrono::nanoseconds used_ = {};
  bool is_most_ = false;
};

// Forbidding a core for a moment moves the calling thread to another, and leaves it unpinned.
void leave_core(int core) {
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed)) return;
  cpu_set_t others = allowed;
  CPU_CLR(core, &others);
  if (!sched_setaffinity(0, sizeof others, &others)) sched_setaffinity(0, sizeof allowed, &allowed);
}

}  // namespace

void Team::Counter::add(std::uint32_t amount) {
  value += amount;
  if (sleepers) syscall(SYS_futex, &value, FUTEX_WAKE_PRIVATE, INT_MAX);
}

void Team::Counter::wait_while(std::uint32_t seen) {
  for (const auto deadline = Clock::now() + kSpin; value == seen;) {
    if (!spins || Clock::now() > deadline) {
      ++sleepers;
      syscall(SYS_futex, &value, FUTEX_WAIT_PRIVATE, seen, nullptr);
      --sleepers;
    }
#ifdef __x86_64__
    __builtin_ia32_pause();
#endif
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

// A thread takes its own items, and then steals from the ranges of the threads that follow it.
template <class AfterEach>
void Team::take_items(Index thread, Index ranges, AfterEach after_each) {
  for (Index distance = 0; distance < ranges; ++distance) {
    const Index owner = (thread + distance) % size;
    std::atomic<std::uint64_t>& range = ranges_[owner].word;
    // The exchange succeeds only on the current word, so a late helper never takes a stale item.
    for (std::uint64_t word = range; std::uint32_t(word) < word >> 32;) {
      if (!range.compare_exchange_weak(word, word + 1)) continue;
      const Index index = std::uint32_t(word++);
      call_(body_, {index, owner, index + 1 == Index(word >> 32)});
      after_each();
    }
  }
}

void Team::run(Index items, void (*call)(const void*, Item) noexcept, const void* body) {
  if (items == 1) return call(body, {0, 0, true});
  call_ = call, body_ = body;
  if (clockid_t clock; !pthread_getcpuclockid(pthread_self(), &clock))
    leaders_clock_.store(clock, std::memory_order_relaxed);
  leaders_core_.store(sched_getcpu(), std::memory_order_relaxed);
  // The helpers count their finished items in `finished_`, and the leader takes its own off `goal`.
  std::uint32_t goal = finished_.value + items;
  for (Index thread = 0; thread < size; ++thread) {
    const std::uint64_t first = items * thread / size, end = items * (thread + 1) / size;
    ranges_[thread].word.store(end << 32 | first, std::memory_order_release);
  }
  loops_.spins.store(true, std::memory_order_relaxed);
  loops_.add(1);
  take_items(0, size, [&] { --goal; });
  for (std::uint32_t seen; (seen = finished_.value) != goal;) finished_.wait_while(seen);
}

void Team::help(Index thread) {
  CoreShare leaders_share;
  auto turn_ends = Clock::now() + kTurn;
  for (std::uint32_t loop; loop = loops_.value, !is_stopping_; loops_.wait_while(loop)) {
    // When all cores are busy, Linux may wake a helper on its leader's core, where it adds nothing.
    // It stays if other programs share that core too, since Linux would put another in its place.
    const int core = sched_getcpu();
    if (core == leaders_core_ && leaders_share.is_most(leaders_clock_)) leave_core(core);
    std::uint32_t unreported = 0;
    take_items(thread, std::min(size, kHelperRanges), [&] {
      ++unreported;
      if (Clock::now() < turn_ends) return;
      finished_.add(std::exchange(unreported, 0));
      sched_yield();
      turn_ends = Clock::now() + kTurn;
    });
    if (unreported) finished_.add(unreported);
  }
}

}  // namespace headrace
