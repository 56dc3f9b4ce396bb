// Barriers and work sharing for the threads that run a program.
#pragma once

#include "kernels.h"

namespace headrace {
namespace {

// Waits until every thread has finished its earlier work. At most one `parallel_for` may follow
// each barrier.
inline void barrier(Team& team) {
  // Only one of the two counters is reset, because slower threads may still be using the other.
  team.cursors[team.thread].next[++team.barriers_passed % 2] = 0;
#pragma omp barrier
}

// Returns the first item of the contiguous range of `items` that `thread` owns.
inline Index first_item(const Team& team, Index thread, Index items) {
  return items * thread / team.size;
}

// Calls `body` once for each item. A thread takes its own items in order, so that it can prefetch
// the next item. It then steals items from up to three other threads, because the cores of a busy
// or virtual machine seldom run equally fast.
template <class Body>
void parallel_for(Team& team, Index items, Body body) {
  for (Index distance = 0; distance < team.size && distance < 4; ++distance) {
    const Index owner = (team.thread + distance) % team.size;
    const Index first = first_item(team, owner, items), end = first_item(team, owner + 1, items);
    Index* next = &team.cursors[owner].next[team.barriers_passed % 2];
    for (Index item; (item = first + __atomic_fetch_add(next, 1, __ATOMIC_RELAXED)) < end;)
      body(item);
  }
}

// A barrier that also returns one shared buffer to all threads. The buffer stays valid until the
// next call of this function.
inline std::byte* barrier_with_buffer(Team& team, Index bytes) {
  barrier(team);
  if (team.thread == 0) *team.common = workspace(Workspace::common, bytes);
  barrier(team);
  return *team.common;
}

}  // namespace
}  // namespace headrace
