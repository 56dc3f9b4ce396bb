// How the threads of a program share its work.
#pragma once

#include "kernels.h"

namespace headrace {
namespace {

// Waits until every thread has ended what came before. One `share` may follow.
inline void meet(Team& team) {
  team.cursors[team.thread].next[++team.meetings % 2] = 0;  // the other may still be taken from
#pragma omp barrier
}

// The start of a thread's own part of `items`.
inline Index first_of(const Team& team, Index thread, Index items) {
  return items * thread / team.size;
}

// A thread takes its own items in order, so that it can fetch the next ahead of time. Then it helps
// a few neighbours, since the cores of a busy or virtual machine seldom run equally fast.
template <class Body>
void share(Team& team, Index items, Body body) {
  for (Index distance = 0; distance < team.size && distance < 4; ++distance) {
    const Index owner = (team.thread + distance) % team.size;
    const Index first = first_of(team, owner, items), end = first_of(team, owner + 1, items);
    Index* next = &team.cursors[owner].next[team.meetings % 2];
    for (Index item; (item = first + __atomic_fetch_add(next, 1, __ATOMIC_RELAXED)) < end;)
      body(item);
  }
}

// A meeting, at which all threads are given the same memory. It is theirs until the next such.
inline std::byte* meet_over(Team& team, Index bytes) {
  meet(team);
  if (team.thread == 0) *team.common = workspace(Workspace::common, bytes);
  meet(team);
  return *team.common;
}

}  // namespace
}  // namespace headrace
